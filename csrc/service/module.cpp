// mk_runtime.decode._service: the decode thread, for Python.
#include <pybind11/pybind11.h>
#include <pybind11/stl.h>

#include <algorithm>
#include <limits>
#include <memory>
#include <optional>
#include <unordered_map>

#include "service/decode_thread.h"

namespace py = pybind11;
using namespace py::literals;

namespace mk {
namespace {

// Saturates, so that a huge value meets the same checks as a large one, and never wraps around.
int32_t to_int32(const py::handle& number) {
  using Range = std::numeric_limits<int32_t>;
  return int32_t(std::clamp<double>(number.cast<double>(), Range::min(), Range::max()));
}

// Returns how many there are, even if they do not all fit. Batch refuses too many.
template <int kRoom>
int32_t copy_tokens(const py::handle& source, int32_t (&tokens)[kRoom]) {
  int32_t count = 0;
  for (const py::handle token : source) {
    if (count < kRoom) tokens[count] = to_int32(token);
    ++count;
  }
  return count;
}

// A model may have fewer cache groups than there is room for.
template <class T>
std::array<T, kMaxCacheGroups> by_group(const py::handle& source) {
  std::array<T, kMaxCacheGroups> values{};
  for (size_t i = 0; i < py::len(source); ++i) values.at(i) = source[py::int_(i)].cast<T>();
  return values;
}

// From `Row` in mk_runtime/decode/interface.py.
MkRow to_row(const py::handle& source) {
  const py::object sampling = source.attr("sampling");
  MkRow row{};
  row.token = to_int32(source.attr("token"));
  row.position = to_int32(source.attr("position"));
  row.end_position = to_int32(source.attr("position") + source.attr("remaining"));
  row.temperature = sampling.attr("temperature").cast<float>();
  row.top_p = sampling.attr("top_p").cast<float>();
  row.min_p = sampling.attr("min_p").cast<float>();
  row.top_k = to_int32(sampling.attr("top_k"));
  row.top_logprobs = to_int32(sampling.attr("top_logprobs"));
  row.seed = PyLong_AsUnsignedLongLongMask(py::int_(sampling.attr("seed")).ptr());
  row.stop_count = copy_tokens(source.attr("stop_tokens"), row.stop_tokens);
  row.scored_count = copy_tokens(sampling.attr("scored_tokens"), row.scored_tokens);
  row.masked = source.attr("masked").cast<bool>();
  row.uses_draft_model = source.attr("uses_draft_model").cast<bool>();

  const py::object penalties = source.attr("penalties");
  if (penalties.is_none()) return row;
  row.has_penalties =
      penalties.attr("penalizes").cast<bool>() || py::len(penalties.attr("bias")) > 0;
  row.frequency_penalty = penalties.attr("frequency_penalty").cast<float>();
  row.presence_penalty = penalties.attr("presence_penalty").cast<float>();
  row.repetition_penalty = penalties.attr("repetition_penalty").cast<float>();
  row.suppressed_until = to_int32(penalties.attr("suppressed_until"));
  row.suppressed_count = copy_tokens(penalties.attr("suppressed_tokens"), row.suppressed_tokens);
  return row;
}

// From `Penalties` in mk_runtime/sampling/params.py.
TokenPenalties to_token_penalties(const py::handle& penalties) {
  if (penalties.is_none()) return {};
  std::unordered_map<int32_t, MkTokenPenalty> by_token;
  for (const auto [token, count] : py::dict(penalties.attr("counts"))) {
    by_token[to_int32(token)].count = to_int32(count);
  }
  for (const auto [token, bias] : py::dict(penalties.attr("bias"))) {
    by_token[to_int32(token)].bias = bias.cast<float>();
  }
  TokenPenalties listed;
  for (const auto& [token, penalty] : by_token)
    listed.push_back({token, penalty.count, penalty.bias});
  return listed;
}

std::vector<int32_t> to_history(const py::handle& source) {
  if (source.is_none()) return {};
  const py::buffer_info tokens = source.cast<py::buffer>().request();
  if (tokens.ndim != 1 || tokens.format != "q" || tokens.strides[0] != tokens.itemsize) {
    throw std::invalid_argument("A history must be an array of type 'q'.");
  }
  std::vector<int32_t> history(tokens.size);
  const auto* first = static_cast<const int64_t*>(tokens.ptr);
  std::transform(first, first + tokens.size, history.begin(),
                 [](int64_t token) { return std::clamp<int64_t>(token, -1, INT32_MAX); });
  return history;
}

void resume(DecodeThread& thread, const py::iterable& sources, uintptr_t stream) {
  std::vector<Entry> entries;
  for (const py::handle source : sources) {
    entries.push_back({to_row(source), by_group<Table>(source.attr("pages")),
                       to_token_penalties(source.attr("penalties")),
                       to_history(source.attr("history"))});
  }
  thread.resume(std::move(entries), reinterpret_cast<void*>(stream));
}

void grant(DecodeThread& thread, int row, const py::sequence& pages) {
  thread.grant(row, by_group<Table>(pages));
}

void allow(DecodeThread& thread, int row, const std::optional<py::buffer>& mask) {
  if (!mask) return thread.allow(row, {});
  const py::buffer_info words = mask->request();
  if (words.ndim != 1 || words.size == 0 || words.itemsize != sizeof(uint32_t) ||
      words.strides[0] != words.itemsize) {
    throw std::invalid_argument("A mask must be one contiguous row of 32-bit words.");
  }
  const auto* first = static_cast<const uint32_t*>(words.ptr);
  thread.allow(row, Mask(first, first + words.size));
}

// Runs `wait` without the GIL, and returns its tokens as a row and the fields of `Sampled`.
template <class Wait>
py::list wait_for_tokens(Wait wait) {
  std::vector<Token> tokens;
  {
    py::gil_scoped_release released;
    tokens = wait();
  }
  py::list list;
  for (const auto& [row, result, score_count, draft_index] : tokens) {
    py::tuple top(result.top_count);
    for (int rank = 0; rank < result.top_count; ++rank) {
      top[rank] = py::make_tuple(result.top_tokens[rank], result.top_logprobs[rank]);
    }
    py::tuple scores(score_count);
    for (int index = 0; index < score_count; ++index) scores[index] = result.scores[index];
    list.append(py::make_tuple(row, result.token, result.logprob, top, scores,
                               result.draft_token % kByModel, draft_index,
                               result.draft_token >= kByModel));
  }
  return list;
}

void translate_fault(std::exception_ptr error) {
  try {
    if (error) std::rethrow_exception(error);
  } catch (const DeviceFault& fault) {
    py::set_error(py::module_::import("mk_runtime.errors").attr("DeviceFault"), fault.what());
  }
}

std::unique_ptr<DecodeThread> start(uintptr_t device, int columns, int vocabulary, int table_pages,
                                    const py::sequence& pool_pages, int positions,
                                    bool has_draft_model) {
  if (columns > kMaxRows || positions < 1 || positions > kMaxRowPositions) {
    throw std::invalid_argument("The device has too many columns or positions.");
  }
  return std::make_unique<DecodeThread>(
      *reinterpret_cast<const MkDevice*>(device),
      DeviceLimits{columns, vocabulary, table_pages, by_group<int>(pool_pages), positions,
                   has_draft_model});
}

py::list poll(DecodeThread& thread, double seconds) {
  return wait_for_tokens([&] { return thread.poll(std::chrono::duration<double>(seconds)); });
}

py::list park(DecodeThread& thread) {
  return wait_for_tokens([&] { return thread.park(); });
}

}  // namespace
}  // namespace mk

PYBIND11_MODULE(_service, module) {
  py::register_local_exception_translator(mk::translate_fault);
  module.attr("PAGE_TOKENS") = mk::kTokensPerPage;
  module.attr("MAX_POSITIONS") = mk::kMaxRowPositions;
  module.attr("MAX_STOP_TOKENS") = mk::kMaxStopTokens;
  module.attr("MAX_TOP_LOGPROBS") = mk::kMaxTopLogprobs;
  module.attr("MAX_SCORED_TOKENS") = mk::kMaxScoredTokens;

  py::class_<mk::DecodeThread>(module, "DecodeThread")
      .def(py::init(&mk::start), "device"_a, "columns"_a, "vocabulary"_a, "table_pages"_a,
           "pool_pages"_a, "positions"_a, "has_draft_model"_a)
      .def("resume", &mk::resume, "rows"_a, "stream"_a)
      .def("grant", &mk::grant, "row"_a, "pages"_a)
      .def("allow", &mk::allow, "row"_a, "mask"_a)
      .def("limit_draft", &mk::DecodeThread::limit_draft, "row"_a, "tokens"_a)
      .def("poll", &mk::poll, "timeout"_a)
      .def("park", &mk::park)
      .def("close", &mk::DecodeThread::close, py::call_guard<py::gil_scoped_release>());
}
