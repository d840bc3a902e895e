#pragma once

#include <cstddef>
#include <functional>
#include <tuple>
#include <unordered_map>
#include <utility>

#include "core/problem.h"

namespace jaxconv {

// The values of the keys that were used last.
//
// When the newer of its two generations is full, the older one is dropped. So finding a key that is
// in steady use writes nothing.
template <class Key, class Value, class Hash = std::hash<Key>>
class Recent {
 public:
  // The value stays in place until the next call.
  template <class Make>
  Value& get(const Key& key, const Make& make) {
    if (const auto found = newer_.find(key); found != newer_.end()) return found->second;
    auto known = older_.extract(key);
    if (newer_.size() == kGeneration) older_ = std::exchange(newer_, {});
    if (known) return newer_.insert(std::move(known)).position->second;
    return newer_.emplace(key, make()).first->second;
  }

 private:
  static constexpr size_t kGeneration = 512;

  std::unordered_map<Key, Value, Hash> newer_;
  std::unordered_map<Key, Value, Hash> older_;
};

// For a tuple that starts with a problem.
struct BySizes {
  size_t operator()(const auto& key) const {
    const Problem& problem = std::get<0>(key);
    auto hash = static_cast<size_t>(problem.pass);
    for (const int64_t size : {problem.x_size(), problem.w_size(), problem.y_size()})
      hash = hash * 1000003 + static_cast<size_t>(size);
    return hash;
  }
};

}  // namespace jaxconv
