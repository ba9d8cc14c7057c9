// A build step: edits a copy of oneDNN's shared library so that it shares nothing with a process.
//
// The loader looks in the global scope first, whatever RTLD_LOCAL says, so the copy would call into
// an engine's oneDNN and OpenMP. RTLD_DEEPBIND would stop that, but breaks every replaced malloc.
// Each edit keeps the file's layout, and so new names are as long as the old ones.
#include <elf.h>

#include <algorithm>
#include <array>
#include <filesystem>
#include <fstream>
#include <iostream>
#include <span>
#include <stdexcept>
#include <string>
#include <string_view>
#include <vector>

namespace {

constexpr std::string_view kOpenMp = "libgomp.so.1";
constexpr std::array<std::string_view, 7> kRuntimes = {
    "libc.so.6",     "libm.so.6",      "libdl.so.2",          "libpthread.so.0",
    "libgcc_s.so.1", "libstdc++.so.6", "ld-linux-x86-64.so.2"};

class Library {
 public:
  explicit Library(const std::filesystem::path& path) : bytes_(std::filesystem::file_size(path)) {
    std::ifstream(path, std::ios::binary).read(bytes_.data(), std::ssize(bytes_));
    if (!std::string_view(bytes_.data(), bytes_.size()).starts_with(ELFMAG) ||
        array<Elf64_Ehdr>(0, 1)[0].e_machine != EM_X86_64) {
      throw std::runtime_error("it is not an x86-64 library");
    }
  }

  template <class Entry>
  std::span<Entry> section(uint32_t type) {
    const Elf64_Shdr& found = header_of(type);
    return array<Entry>(found.sh_offset, found.sh_size / sizeof(Entry));
  }

  char* name(uint64_t offset) {
    return array<char>(headers()[header_of(SHT_DYNAMIC).sh_link].sh_offset + offset, 1).data();
  }

  Elf64_Shdr& header_of(uint32_t type) {
    for (Elf64_Shdr& header : headers()) {
      if (header.sh_type == type) return header;
    }
    throw std::runtime_error("it has no section of type " + std::to_string(type));
  }

  Elf64_Dyn& entry(int64_t tag) {
    for (Elf64_Dyn& found : section<Elf64_Dyn>(SHT_DYNAMIC)) {
      if (found.d_tag == tag) return found;
    }
    throw std::runtime_error("it has no dynamic entry " + std::to_string(tag));
  }

  void save(const std::filesystem::path& path) const {
    if (!std::ofstream(path, std::ios::binary).write(bytes_.data(), std::ssize(bytes_)).flush()) {
      throw std::runtime_error("cannot write " + path.string());
    }
  }

 private:
  template <class Entry>
  std::span<Entry> array(uint64_t offset, uint64_t count) {
    if (offset + count * sizeof(Entry) > bytes_.size()) throw std::runtime_error("it is cut short");
    return {reinterpret_cast<Entry*>(bytes_.data() + offset), count};
  }

  std::span<Elf64_Shdr> headers() {
    const Elf64_Ehdr& file = array<Elf64_Ehdr>(0, 1)[0];
    return array<Elf64_Shdr>(file.e_shoff, file.e_shnum);
  }

  std::vector<char> bytes_;
};

// Otherwise an engine that later asks for its own libdnnl would be handed ours.
void set_soname(Library& library, const std::string& soname) {
  char* name = library.name(library.entry(DT_SONAME).d_un.d_val);
  if (std::string_view(name).size() != soname.size()) {
    throw std::runtime_error("its SONAME " + std::string(name) + " is not as long as " + soname);
  }
  std::ranges::copy(soname, name);
}

// The entry that asked for libgomp now asks the loader to look in the library itself first.
void trade_openmp_for_symbolic_binding(Library& library) {
  bool traded = false;
  for (Elf64_Dyn& entry : library.section<Elf64_Dyn>(SHT_DYNAMIC)) {
    if (entry.d_tag != DT_NEEDED) continue;
    const std::string needed = library.name(entry.d_un.d_val);
    if (needed == kOpenMp) {
      entry = {DT_SYMBOLIC, {0}};
      traded = true;
    } else if (std::ranges::find(kRuntimes, needed) == kRuntimes.end()) {
      throw std::runtime_error("it needs " + needed + ", wanted a CPU-only build on GNU OpenMP");
    }
  }
  if (!traded) throw std::runtime_error("it does not use GNU OpenMP");
}

// To the names in serial_openmp.c.
void rename_openmp_imports(Library& library) {
  const auto symbols = library.section<Elf64_Sym>(SHT_DYNSYM);
  const auto versions = library.section<Elf64_Versym>(SHT_GNU_versym);
  for (size_t i = 0; i < symbols.size(); ++i) {
    char* name = library.name(symbols[i].st_name);
    const std::string_view old = name;
    if (!old.starts_with("omp_") && !old.starts_with("GOMP_")) continue;
    std::ranges::copy(std::string_view(old[0] == 'o' ? "moe_" : "MOER_"), name);
    versions[i] = VER_NDX_GLOBAL;
  }
}

// Unlinks libgomp from the list of files whose symbol versions the loader checks.
void drop_openmp_versions(Library& library) {
  const auto next = [](Elf64_Verneed* file) {
    return reinterpret_cast<Elf64_Verneed*>(reinterpret_cast<char*>(file) + file->vn_next);
  };
  auto* before = library.section<Elf64_Verneed>(SHT_GNU_verneed).data();
  for (; before->vn_next != 0; before = next(before)) {
    const Elf64_Verneed* file = next(before);
    if (library.name(file->vn_file) != kOpenMp) continue;
    before->vn_next = file->vn_next == 0 ? 0 : before->vn_next + file->vn_next;
    --library.entry(DT_VERNEEDNUM).d_un.d_val;
    --library.header_of(SHT_GNU_verneed).sh_info;
    return;
  }
  throw std::runtime_error("its list of libgomp's versions cannot be removed");
}

}  // namespace

int main(int count, char** arguments) {
  if (count != 3) {
    std::cerr << "usage: moer_isolate_onednn LIBDNNL OUTPUT\n";
    return 2;
  }
  try {
    const std::filesystem::path output = arguments[2];
    Library library(arguments[1]);
    set_soname(library, output.filename());
    trade_openmp_for_symbolic_binding(library);
    rename_openmp_imports(library);
    drop_openmp_versions(library);
    library.save(output);
    return 0;
  } catch (const std::exception& failure) {
    std::cerr << "cannot use " << arguments[1] << " as oneDNN: " << failure.what() << '\n';
    return 1;
  }
}
