// The work of the codec's kernels, as plain data. rules/codec.h has the format.
#pragma once

#include <cstdint>
#include <vector>

#include "core/dtype.h"
#include "rules/codec.h"

namespace fastdp {

using rules::kBlockCount;

// Whole blocks. The codes are aligned to 16 bytes.
struct Encoded {
  char* codes = nullptr;
  uint16_t* scales = nullptr;

  FASTDP_INLINE Encoded from_block(int64_t block, int bits) const {
    return {codes + block * (kBlockCount / 8 * bits), scales + block};
  }
  FASTDP_INLINE Encoded shifted(int64_t bytes) const {
    return {codes + bytes, scales + bytes / int64_t{sizeof *scales}};
  }
};

// Of `count` elements, a whole number of blocks: their codes, then their scales, then padding.
constexpr int64_t encoded_bytes(int64_t count, int bits) {
  return count / 8 * bits + (count / kBlockCount * int64_t{sizeof(uint16_t)} + 15) / 16 * 16;
}

enum class CodecForm {
  kEncode,  // encoded = the sum of the terms from `plain` on - base
  kSum,     // encoded = scale * the sum of the terms
  kDecode,  // plain = *keep * base + scale * the sum of the terms
};

// The plain arrays have the batch's type, and may end within a block.
struct CodecTask {
  int64_t count = 0;
  char* plain = nullptr;        // null reads as zeros
  const char* base = nullptr;   // null is left out. In kDecode it may be `plain`.
  const float* keep = nullptr;  // null is 1
  // The terms are equally spaced, and added in that order in fp32.
  Encoded first_term;  // not in kEncode
  int64_t stride = 0;  // bytes
  int terms = 1;
  float scale = 1;
  Encoded encoded;
  // With the batch's key, these choose the random rounding.
  uint32_t seed = 0, first_block = 0;
};

struct CodecBatch {
  CodecForm form;
  DType dtype;
  int bits;
  const uint64_t* key;  // on the device
  std::vector<CodecTask> tasks = {};
};

// The task for `count` of its elements, from `start`, which begins a block.
inline CodecTask slice_of(CodecTask task, const CodecBatch& batch, int64_t start, int64_t count) {
  const int64_t offset = start * size_of(batch.dtype), block = start / kBlockCount;
  task.count = count;
  if (task.plain) task.plain += offset;
  if (task.base) task.base += offset;
  for (Encoded* array : {&task.first_term, &task.encoded}) {
    if (array->codes) *array = array->from_block(block, batch.bits);
  }
  task.first_block += block;
  return task;
}

// Calls visit(form, Element{}, bits), where the first and last are std::integral_constant.
template <class Visitor>
auto visit_codec(CodecForm form, DType dtype, int bits, Visitor&& visit) {
  const auto with_form = [&](auto known, auto element) {
    return bits == 8 ? visit(known, element, std::integral_constant<int, 8>{})
                     : visit(known, element, std::integral_constant<int, 4>{});
  };
  if (form == CodecForm::kSum) {  // which has no plain array
    return with_form(std::integral_constant<CodecForm, CodecForm::kSum>{}, float{});
  }
  return visit_dtype(dtype, [&](auto element) {
    return form == CodecForm::kEncode
               ? with_form(std::integral_constant<CodecForm, CodecForm::kEncode>{}, element)
               : with_form(std::integral_constant<CodecForm, CodecForm::kDecode>{}, element);
  });
}

// What each form does to one block, of which `count` elements exist. Besides what the codec needs,
// `Worker` moves its columns:
//   load<T>(array, count, values), with zeros past `count`; store<T>(array, count, values);
//   load_codes<Column>(array, codes); store_codes<Column>(array, codes); store_scale(to, scale).
template <CodecForm kForm, class T, int kBits, class Worker>
FASTDP_INLINE void transcode_block(const CodecTask& task, uint32_t key, int64_t block, int count) {
  using Codec = rules::Codec<kBits, Worker>;
  using Column = typename Codec::Column;
  const int64_t offset = block * kBlockCount * sizeof(T);
  typename Codec::Values values, other;
  typename Codec::Codes codes;

  if constexpr (kForm == CodecForm::kEncode) {
    if (task.plain) {
      Worker::template load<T>(task.plain + offset, count, values);
      for (int term = 1; term < task.terms; ++term) {
        Worker::template load<T>(task.plain + term * task.stride + offset, count, other);
        Codec::add(other, values);
      }
    } else {
      Codec::for_each([&](int row, int v)
                          FASTDP_INLINE_LAMBDA { values[row][v] = typename Codec::Floats{}; });
    }
    if (task.base) {
      Worker::template load<T>(task.base + offset, count, other);
      Codec::for_each([&](int row, int v) FASTDP_INLINE_LAMBDA {
        const auto now = values[row][v], before = other[row][v];
        values[row][v] = now == before ? typename Codec::Floats{} : now - before;  // even if inf
      });
    }
  } else {
    const auto decode = [&](int term, typename Codec::Values& into) FASTDP_INLINE_LAMBDA {
      const Encoded from = task.first_term.shifted(term * task.stride).from_block(block, kBits);
      Worker::template load_codes<Column>(from.codes, codes);
      Codec::decode(codes, *from.scales, task.scale, into);
    };
    decode(0, values);
    for (int term = 1; term < task.terms; ++term) {
      decode(term, other);
      Codec::add(other, values);
    }
  }

  if constexpr (kForm == CodecForm::kDecode) {
    if (task.base) {
      const float keep = task.keep ? *task.keep : 1.0f;
      Worker::template load<T>(task.base + offset, count, other);
      Codec::for_each([&](int row, int v)
                          FASTDP_INLINE_LAMBDA { values[row][v] += keep * other[row][v]; });
    }
    Worker::template store<T>(task.plain + offset, count, values);
  } else {
    const Encoded to = task.encoded.from_block(block, kBits);
    Worker::store_scale(to.scales, Codec::encode(values, key, task.first_block + block, codes));
    Worker::template store_codes<Column>(to.codes, codes);
  }
}

FASTDP_INLINE uint32_t key_of(const CodecTask& task, const uint64_t* key) {
  return keyed_hash(static_cast<uint32_t>(*key), task.seed);
}

}  // namespace fastdp
