#pragma once

#include <cstdint>

namespace mixprec::cpu {

// Transposes a matrix of bytes on the calling thread. `rows` and `columns` are the source's.
void transpose_bytes(const char* source, int64_t source_pitch, char* target, int64_t target_pitch, int64_t rows,
                     int64_t columns);

}  // namespace mixprec::cpu
