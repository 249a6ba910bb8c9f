# Builds the stand-in driver: make -C tests/standin. Then LD_LIBRARY_PATH=target/standin makes it the GPU.

OUT := ../../target/standin
HEADERS := $(wildcard *.h) $(wildcard ../../kernels/*)
FLAGS := -std=c++17 -march=native -fPIC -fvisibility=hidden -fno-strict-aliasing -fcf-protection=none \
	-Wall -Werror -Wno-unknown-pragmas -Wno-psabi -I ..
# Instruments each memory access. memory.cpp supplies the hooks, in place of libtsan.
KERNEL_FLAGS := -O2 -x c++ -fsanitize=thread --param tsan-instrument-func-entry-exit=0
# The executor of machine code must round each operation as it is written.
SASS_FLAGS := -std=c++20 -O3 -ffp-contract=off -fno-trapping-math -fno-math-errno \
	-DCUDA_TOOLS='"$(abspath ../../.cuda/nvidia/cu13/bin)"' -DLISTINGS='"$(abspath $(OUT))/listings"'

$(OUT)/libcuda.so: $(addprefix $(OUT)/,module.o faults.o $(patsubst %.cpp,%.o,$(wildcard *.cpp sass/*.cpp)))
	$(CXX) -shared -Wl,-z,nodelete -Wl,--no-undefined $^ -o $@
	ln -sfn . $(OUT)/lib64  # where the cust crate looks for it, under CUDA_LIBRARY_PATH

$(OUT)/sass/%.o: sass/%.cpp machine.h $(wildcard sass/*.h)
	mkdir -p $(@D)
	$(CXX) $(FLAGS) $(SASS_FLAGS) -c $< -o $@

$(OUT)/%.o: %.cpp $(wildcard *.h) | $(OUT)
	$(CXX) $(FLAGS) -O3 -c $< -o $@

vpath %.cu ../../kernels
$(OUT)/%.o: %.cu $(HEADERS) | $(OUT)
	$(CXX) $(FLAGS) $(KERNEL_FLAGS) -c $< -o $@

$(OUT):
	mkdir -p $@
