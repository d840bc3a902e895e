#pragma once

#include <algorithm>
#include <list>
#include <utility>

namespace jaxconv {

// The values of the keys that were used last.
template <class Key, class Value>
class Recent {
 public:
  template <class Make>
  const Value& get(const Key& key, const Make& make) {
    const auto found = std::ranges::find(entries_, key, &Entry::first);
    if (found != entries_.end()) {
      entries_.splice(entries_.begin(), entries_, found);
    } else {
      entries_.emplace_front(key, make());
      if (entries_.size() > kCapacity) entries_.pop_back();
    }
    return entries_.front().second;
  }

 private:
  using Entry = std::pair<Key, Value>;
  static constexpr size_t kCapacity = 256;

  std::list<Entry> entries_;
};

}  // namespace jaxconv
