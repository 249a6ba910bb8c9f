# Builds the stand-in driver: make -C tests/standin. Then LD_LIBRARY_PATH=target/standin makes it the GPU.

OUT := ../../target/standin
HEADERS := $(wildcard *.h) $(wildcard ../../kernels/*)
FLAGS := -std=c++17 -march=native -fPIC -fvisibility=hidden -fno-strict-aliasing -fcf-protection=none \
	-Wall -Werror -Wno-unknown-pragmas -Wno-psabi -I ..
# Instruments each memory access. memory.cpp supplies the hooks, in place of libtsan.
KERNEL_FLAGS := -O2 -x c++ -fsanitize=thread --param tsan-instrument-func-entry-exit=0

$(OUT)/libcuda.so: $(addprefix $(OUT)/,module.o faults.o $(patsubst %.cpp,%.o,$(wildcard *.cpp)))
	$(CXX) -shared -Wl,-z,nodelete -Wl,--no-undefined $^ -o $@
	ln -sfn . $(OUT)/lib64  # where the cust crate looks for it, under CUDA_LIBRARY_PATH

$(OUT)/%.o: %.cpp $(wildcard *.h) | $(OUT)
	$(CXX) $(FLAGS) -O3 -c $< -o $@

vpath %.cu ../../kernels
$(OUT)/%.o: %.cu $(HEADERS) | $(OUT)
	$(CXX) $(FLAGS) $(KERNEL_FLAGS) -c $< -o $@

$(OUT):
	mkdir -p $@
