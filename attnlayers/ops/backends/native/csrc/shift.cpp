// ops.shift_channels and its transpose. It copies bytes, so it serves every dtype.
#include <cstring>

#include "kernels.h"
#include "strips.h"

namespace {

char* bytes(const Call& call, const std::string& name, Index count) {
  return reinterpret_cast<char*>(const_cast<bool*>(call.flags(name, count)));  // a flag is one byte
}

// For runs as short as a group of channels, a call of memcpy would cost more than the copy.
inline void copy_run(const char* source, Index count, char* target) {
  constexpr Index kChunk = 16;
  if (count < kChunk) {
    std::memcpy(target, source, count);
    return;
  }
  for (Index done = 0; done < count; done += kChunk) {
    const Index first = std::min(done, count - kChunk);  // the last chunk may overlap the one before it
    std::memcpy(target + first, source + first, kChunk);
  }
}

}  // namespace

void shift_channels(const Call& call) {
  const Index height = call.integer("height"), width = call.integer("width"), direction = call.integer("direction");
  const Index token_bytes = call.integer("token_bytes"), group_bytes = call.integer("group_bytes");
  const Index row_bytes = width * token_bytes, all_bytes = call.integer("batch") * height * row_bytes;
  const char* x = bytes(call, "x", all_bytes);
  char* out = bytes(call, "out", all_bytes);
  const std::vector<char> zeros(token_bytes);

  const auto write_token = [&](Index row, Index column, Index place) {
    // The processor does not foresee these scattered accesses by itself, and would take twice as long.
    constexpr Index kAhead = 2048, kLine = kCacheLine * sizeof(float);
    for (Index byte = 0; byte < token_bytes && place + row_bytes + kAhead + byte < all_bytes; byte += kLine) {
      __builtin_prefetch(x + place + row_bytes + kAhead + byte);
      __builtin_prefetch(out + place + kAhead + byte);
    }
    UNROLLED for (int group = 0; group < kShiftGroups; ++group) {
      const Index down = direction * kShiftSources[group].down, across = direction * kShiftSources[group].across;
      const Index first = group * group_bytes;
      const bool exists = row + down >= 0 && row + down < height && column + across >= 0 && column + across < width;
      const char* token = exists ? x + (place + down * row_bytes + across * token_bytes) : zeros.data();
      copy_run(token + first, group == kShiftGroups - 1 ? token_bytes - first : group_bytes, out + place + first);
    }
  };
  for_each_team(call, [&](Team& team) {
    team.share(height, [&](Share share) {
      Index place = (share.sample * height + share.first) * row_bytes;
      for (Index row = share.first; row < share.last; ++row) {
        for (Index column = 0; column < width; ++column, place += token_bytes) write_token(row, column, place);
      }
    });
  });
}
