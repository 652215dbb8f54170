#include "core/encoder.h"

#include <algorithm>

namespace fastdp {
namespace {

// From the middle of each weight. The key is new unless none of these has moved, and even then the
// rounding of a block is new if its largest value is.
constexpr int64_t kSampleBytes = 1024;

Encoded place_of(const Bucket& bucket, const Chunk& chunk, const Segment& segment, char* part) {
  uint16_t* const scales = reinterpret_cast<uint16_t*>(part + chunk.part_count / 8 * bucket.bits);
  return Encoded{part, scales}.from_block(segment.in_part / kBlockCount, bucket.bits);
}

template <class Char>
Char* start_of(const Bucket& bucket, const Segment& segment, Char* whole) {
  return whole ? whole + segment.in_parameter * size_of(bucket.dtype) : nullptr;
}

int64_t offset_in_shard(const Bucket& bucket, const Piece& piece) {
  return bucket.gradient_offset + piece.in_shard * size_of(bucket.dtype);
}

}  // namespace

Encoder::Encoder(Device& device, const Plan& plan, int rank, int64_t part_bytes)
    : device_(device),
      rank_(rank),
      mean_scale_(1.0f / static_cast<float>(plan.ranks)),
      key_(device.allocate_staging(sizeof(uint64_t))) {
  const auto encodes_changes = [](const Bucket& bucket) { return bucket.encodes_changes(); };
  if (std::any_of(plan.buckets.begin(), plan.buckets.end(), encodes_changes)) {
    previous_ = device.allocate_staging(part_bytes);
  }
}

void Encoder::rekey(const Plan& plan, const std::vector<char*>& weights) {
  std::vector<ChecksumTask> samples;
  for (int parameter = 0; parameter < plan.size(); ++parameter) {
    const ParameterSpec& spec = plan.parameters[parameter];
    if (!weights[parameter] || !spec.compared || spec.role == Role::kLocal) continue;
    const int64_t bytes = spec.count * size_of(spec.dtype), length = std::min(bytes, kSampleBytes);
    const int64_t start = (bytes - length) / 2 / kAlignment * kAlignment;
    samples.push_back({weights[parameter] + start, length, key_.as<uint64_t>()});
  }
  device_.zero(key_.at(0), key_.bytes);
  device_.checksum(samples);
}

CodecTask Encoder::encoding(const Bucket& bucket, const Chunk& chunk, const Segment& segment,
                            Stage stage, int sender, char* part) {
  CodecTask task;
  task.count = segment.count;
  task.encoded = place_of(bucket, chunk, segment, part);
  task.seed =
      keyed_hash<uint32_t>(sender << 2 | static_cast<int>(stage), segment.operand->parameter);
  task.first_block = segment.in_parameter / kBlockCount;
  return task;
}

void Encoder::set_terms(CodecTask& task, const Bucket& bucket, const Chunk& chunk,
                        const Segment& segment, Terms terms) {
  task.first_term = place_of(bucket, chunk, segment, terms.first);
  task.stride = terms.stride;
  task.terms = terms.count;
}

CodecTask Encoder::decoding(const Bucket& bucket, const Chunk& chunk, const Segment& segment,
                            char* part) {
  CodecTask task;
  task.count = segment.count;
  task.plain = start_of(bucket, segment, segment.operand->to);
  set_terms(task, bucket, chunk, segment, {part, 0, 1});
  return task;
}

CodecBatch Encoder::encode_terms(const Bucket& bucket, const Chunk& chunk, const PartOf& to) const {
  CodecBatch result = batch(CodecForm::kEncode, bucket);
  for (const Segment& segment : chunk.segments) {
    CodecTask task = encoding(bucket, chunk, segment, Stage::kTerm, rank_, to(segment.owner));
    task.plain = const_cast<char*>(start_of(bucket, segment, segment.operand->from));
    result.tasks.push_back(task);
  }
  return result;
}

CodecBatch Encoder::encode_machine_sums(const Bucket& bucket, const Chunk& chunk, int machine,
                                        const std::function<Terms(int owner)>& terms,
                                        const PartOf& to) const {
  CodecBatch result = batch(CodecForm::kEncode, bucket);
  for (const Segment& segment : chunk.segments) {
    const Terms theirs = terms(segment.owner);
    if (theirs.count == 0) continue;
    CodecTask task = encoding(bucket, chunk, segment, Stage::kTerm, machine, to(segment.owner));
    task.plain = theirs.first + segment.in_part * size_of(bucket.dtype);
    task.stride = theirs.stride;
    task.terms = theirs.count;
    result.tasks.push_back(task);
  }
  return result;
}

CodecBatch Encoder::encode_mean(const Bucket& bucket, const Chunk& chunk, Terms terms,
                                char* to) const {
  CodecBatch result = batch(CodecForm::kSum, bucket);
  for (const Segment& segment : segments_of(chunk, rank_)) {
    CodecTask task = encoding(bucket, chunk, segment, Stage::kMean, 0, to);
    set_terms(task, bucket, chunk, segment, terms);
    task.scale = mean_scale_;
    result.tasks.push_back(task);
  }
  return result;
}

CodecBatch Encoder::accumulate_mean(const Bucket& bucket, const Chunk& chunk, Terms terms,
                                    const Buffer& shard) const {
  CodecBatch result = batch(CodecForm::kDecode, bucket);
  for (const Segment& segment : segments_of(chunk, rank_)) {
    CodecTask& task = result.tasks.emplace_back();
    task.count = segment.count;
    task.plain = shard.at(offset_in_shard(bucket, segment));
    task.keep = segment.operand->keep;
    task.base = task.keep ? task.plain : nullptr;
    set_terms(task, bucket, chunk, segment, terms);
    task.scale = mean_scale_;
  }
  return result;
}

CodecBatch Encoder::decode_means(const Bucket& bucket, const Chunk& chunk,
                                 const PartOf& from) const {
  CodecBatch result = batch(CodecForm::kDecode, bucket);
  for (const Segment& segment : chunk.segments) {
    if (!segment.operand->to) continue;
    result.tasks.push_back(decoding(bucket, chunk, segment, from(segment.owner)));
  }
  return result;
}

void Encoder::remember(const Plan& plan, const std::vector<Operand>& operands) {
  std::vector<CopyTask> copies;
  for (const Operand& operand : operands) {
    const Bucket& bucket = plan.buckets[operand.placement->bucket];
    if (!bucket.encodes_changes()) continue;
    if (previous_.bytes < plan.shard_bytes) previous_ = device_.allocate_staging(plan.shard_bytes);
    const Piece piece = plan.piece_of(operand.parameter, rank_);
    const int64_t size = size_of(bucket.dtype);
    copies.push_back({operand.to + piece.in_parameter * size,
                      previous_.at(offset_in_shard(bucket, piece)), piece.count * size});
  }
  device_.copy(copies);
  has_remembered_ = true;
}

void Encoder::encode_changes(const Bucket& bucket, const Chunk& chunk, const Fill& fill,
                             char* part) {
  const int64_t size = size_of(bucket.dtype);
  const std::vector<Segment> segments = segments_of(chunk, rank_);
  std::vector<CopyTask> copies;
  CodecBatch changes = batch(CodecForm::kEncode, bucket), sums = batch(CodecForm::kDecode, bucket);
  for (const Segment& segment : segments) {
    char* const previous =
        previous_.at(has_remembered_ ? offset_in_shard(bucket, segment) : segment.in_part * size);
    CodecTask change = encoding(bucket, chunk, segment, Stage::kChange, 0, part);
    CodecTask sum = decoding(bucket, chunk, segment, part);
    change.plain = sum.plain;
    change.base = sum.base = previous;
    copies.push_back({change.plain, previous, segment.count * size});
    changes.tasks.push_back(change);
    sums.tasks.push_back(sum);
  }
  if (!has_remembered_) {
    device_.copy(copies);
    fill(segments, nullptr);
  }
  device_.transcode(changes);
  device_.transcode(sums);
}

CodecBatch Encoder::add_changes(const Bucket& bucket, const Chunk& chunk,
                                const PartOf& from) const {
  CodecBatch result = batch(CodecForm::kDecode, bucket);
  for (const Segment& segment : chunk.segments) {
    if (segment.owner == rank_) continue;
    CodecTask task = decoding(bucket, chunk, segment, from(segment.owner));
    task.base = task.plain;
    result.tasks.push_back(task);
  }
  return result;
}

}  // namespace fastdp
