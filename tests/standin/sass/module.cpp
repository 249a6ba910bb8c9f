// Reads the kernels of a fatbin: their resources from the cubin, and their code from cuobjdump's listing.

#include <elf.h>
#include <unistd.h>

#include <cstdarg>
#include <filesystem>
#include <fstream>
#include <sstream>

#include "machine.h"

namespace standin::sass {

std::string format(const char* pattern, ...) {
  char text[2048];
  va_list arguments;
  va_start(arguments, pattern);
  vsnprintf(text, sizeof text, pattern, arguments);
  va_end(arguments);
  return text;
}

int shared_start() { return chip.capability >= 90 ? kReservedSharedBytes : 0; }

namespace {

template <class T>
T read(std::string_view bytes, size_t at) {
  T value;
  memcpy(&value, bytes.data() + at, sizeof value);
  return value;
}

std::string contents(const std::string& path) { return (std::stringstream() << std::ifstream(path).rdbuf()).str(); }

// A folder with the files `cubin`, `usage` and `listing`. It is kept, since disassembly takes seconds.
std::string unpacked(std::string_view fatbin) {
  const size_t hash = std::hash<std::string_view>()(fatbin);
  const std::string folder = format("%s/%016zx-sm_%d", LISTINGS, hash, chip.capability);
  if (std::filesystem::exists(folder)) return folder;
  const std::string draft = format("%s.%d", folder.c_str(), getpid());
  std::filesystem::create_directories(draft);
  std::ofstream(draft + "/fatbin") << fatbin;
  const std::string command = format(
      "cd '%s' && PATH='%s':$PATH && cuobjdump -xelf sm_%d fatbin > /dev/null && mv *.cubin cubin && "
      "cuobjdump -res-usage cubin > usage && cuobjdump -sass cubin > listing",
      draft.c_str(), CUDA_TOOLS, chip.capability);
  const bool succeeded = system(command.c_str()) == 0;
  std::error_code another_process_was_first;
  if (succeeded) std::filesystem::rename(draft, folder, another_process_was_first);
  std::filesystem::remove_all(draft);
  if (!succeeded)
    throw Fault(format("cuobjdump found no code for sm_%d; `scripts/setup cuda` installs it", chip.capability));
  return folder;
}

std::map<std::string, std::string> sections_of(const std::string& elf) {
  const auto header = read<Elf64_Ehdr>(elf, 0);
  const auto section = [&](int index) { return read<Elf64_Shdr>(elf, header.e_shoff + index * header.e_shentsize); };
  const char* names = &elf[section(header.e_shstrndx).sh_offset];
  std::map<std::string, std::string> sections;
  for (int index = 0; index < header.e_shnum; ++index) {
    const Elf64_Shdr own = section(index);
    if (own.sh_type != SHT_NOBITS) sections[names + own.sh_name] = elf.substr(own.sh_offset, own.sh_size);
  }
  return sections;
}

// An attribute is a byte for its form, a byte for its kind, and two for its value or for the size of what follows.
void read_attributes(Kernel& kernel, std::string_view info) {
  enum { kSized = 4, kMaxThreads = 0x05, kParameterBank = 0x0a };
  for (size_t at = 0; at < info.size(); at += 4 + (info[at] == kSized ? read<uint16_t>(info, at + 2) : 0)) {
    const auto field = [&](int offset) { return read<uint16_t>(info, at + 4 + offset); };
    if (info[at + 1] == kMaxThreads) kernel.max_threads = field(0) * field(4) * field(8);
    if (info[at + 1] == kParameterBank) {
      kernel.parameters_at = field(4);
      kernel.parameter_bytes = field(6);
    }
  }
}

void read_usage(Kernel& kernel, const std::string& usage) {
  const char* line = &usage[usage.find("REG:", usage.find("Function " + kernel.name + ":"))];
  sscanf(line, "REG:%d STACK:%d SHARED:%d", &kernel.registers, &kernel.stack_bytes, &kernel.shared_bytes);
  kernel.shared_bytes = std::max(0, kernel.shared_bytes - shared_start());
}

std::deque<Kernel> read_kernels(const std::string& folder) {
  auto sections = sections_of(contents(folder + "/cubin"));
  const std::string usage = contents(folder + "/usage");
  std::deque<Kernel> kernels;
  std::ifstream listing(folder + "/listing");
  for (std::string line; getline(listing, line);) {
    if (const size_t at = line.find("Function : "); at != line.npos) {
      Kernel& kernel = kernels.emplace_back();
      kernel.name = line.substr(at + strlen("Function : "));
      kernel.machine_code = sections[".text." + kernel.name];
      kernel.banks[0] = sections[".nv.constant0." + kernel.name];
      kernel.banks[2] = sections[".nv.constant2." + kernel.name];
      kernel.banks[3] = sections[".nv.constant3"];
      read_attributes(kernel, sections[".nv.info." + kernel.name]);
      read_usage(kernel, usage);
    } else if (const size_t end = line.find(';'); !kernels.empty() && end != line.npos) {
      const size_t start = line.find_first_not_of(' ', line.find("*/") + 2);
      kernels.back().text.push_back(line.substr(start, line.find_last_not_of(' ', end - 1) + 1 - start));
    }
  }
  return kernels;
}

void add_kernels(std::string_view fatbin, Kernels& kernels) {
  static std::map<std::string, std::deque<Kernel>> loaded;
  const std::string folder = unpacked(fatbin);
  if (!loaded.count(folder)) loaded[folder] = read_kernels(folder);
  for (Kernel& kernel : loaded[folder]) {
    kernels[kernel.name] = {.name = kernel.name.c_str(),
                            .args_bytes = size_t(kernel.parameter_bytes),
                            .most_threads = unsigned(kernel.max_threads),
                            .registers = kernel.registers,
                            .machine_code = &kernel};
  }
}

}  // namespace

std::string load(const void* fatbin, Kernels& kernels) try {
  constexpr size_t kHeaderBytes = 16;
  const char* bytes = static_cast<const char*>(fatbin);
  add_kernels({bytes, kHeaderBytes + read<uint64_t>({bytes, kHeaderBytes}, 8)}, kernels);
  if (const char* path = getenv("ATCA_STANDIN_REPLACEMENTS")) add_kernels(contents(path), kernels);
  return {};
} catch (const Fault& fault) {
  return fault.what();
}

}  // namespace standin::sass
