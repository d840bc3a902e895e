#pragma once

// Only the driver and the copy engine know what is inside.
struct alignas(64) CUtensorMap {
  unsigned char opaque[128];
};
