#include "cuda/runtime/generated.h"

#include <map>
#include <mutex>
#include <shared_mutex>
#include <sstream>

#include "core/request.h"

namespace jaxconv::cuda {

const Generated& loaded(std::string_view digest, std::string_view image, std::string_view kernel,
                        std::string_view names) {
  static std::shared_mutex mutex;
  static auto& known = *new std::map<std::string, Generated, std::less<>>;
  {
    const std::shared_lock lock(mutex);
    if (const auto found = known.find(digest); found != known.end()) return found->second;
  }
  const std::scoped_lock lock(mutex);
  if (const auto found = known.find(digest); found != known.end()) return found->second;

  // CUDA is told no size, and copies the image. An attribute's bytes need not be aligned.
  require(image.starts_with("\177ELF"), "a generated kernel's image must be an ELF file");
  const std::string aligned(image);
  cudaLibrary_t library = nullptr;
  check(cudaLibraryLoadData(&library, aligned.data(), nullptr, nullptr, 0, nullptr, nullptr, 0),
        "loading a generated kernel");
  Generated code{std::string(kernel), {}};
  std::istringstream words{std::string(names)};
  for (std::string name; words >> name;) {
    cudaKernel_t entry = nullptr;
    check(cudaLibraryGetKernel(&entry, library, name.c_str()), "finding a generated kernel");
    code.entries.push_back(entry);
  }
  return known.emplace(digest, std::move(code)).first->second;
}

void launch(const Generated& code, int entry, const Launch& shape, const void* first,
            const void* second) {
  require(entry < std::ssize(code.entries), "a generated kernel lacks an entry point");
  const void* const kernel = code.entries[entry];
  const cudaLaunchConfig_t config = prepared(code.kernel.c_str(), kernel, shape);
  void* parameters[] = {const_cast<void*>(first), const_cast<void*>(second)};
  if (!shape.stream.only_loads)
    check(cudaLaunchKernelExC(&config, kernel, parameters), code.kernel.c_str());
}

}  // namespace jaxconv::cuda
