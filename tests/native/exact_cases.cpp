// Runs every CPU algorithm, in every instruction set and type, against plain loops on small
// integers.
#include <cmath>
#include <cstdio>
#include <random>
#include <vector>

#include "core/scalar.h"
#include "cpu/runtime/run.h"
#include "thread_pool.h"

namespace {

using namespace jaxconv;

struct Layer {
  int64_t batch, height, width, groups, inputs, outputs, kernel, stride, dilation, pad;
};

// `inputs` and `outputs` are per group.
constexpr Layer kLayers[] = {{2, 13, 11, 1, 40, 52, 3, 1, 1, 1}, {3, 14, 9, 1, 19, 35, 2, 2, 1, 1},
                             {1, 12, 13, 2, 6, 10, 3, 1, 2, 2},  {2, 11, 19, 37, 1, 1, 5, 2, 1, 2},
                             {1, 9, 10, 10, 2, 2, 3, 1, 1, 1},   {2, 9, 43, 1, 3, 2, 5, 1, 1, 2},
                             {1, 20, 37, 1, 1, 1, 7, 2, 1, 3},   {2, 16, 16, 1, 3, 24, 4, 4, 1, 0},
                             {1, 7, 8, 6, 1, 3, 3, 1, 1, -1},    {1, 4, 5, 1, 150, 70, 3, 1, 1, 1}};

Problem problem_of(const Layer& layer) {
  Problem problem;
  for (const auto& [i, size] : {std::pair(1, layer.height), {2, layer.width}}) {
    Axis& axis = problem.axes[i];
    axis = {size, 0, layer.kernel, layer.stride, layer.dilation, layer.pad};
    axis.output = (size + 2 * axis.pad - axis.reach() - 1) / axis.stride + 1;
  }
  problem.batch = layer.batch;
  problem.groups = layer.groups;
  problem.group_inputs = layer.inputs;
  problem.group_outputs = layer.outputs;
  return problem;
}

using Values = std::vector<double>;

Values exact_result(const Problem& problem, const Values& a, const Values& b) {
  const Axis& rows = problem.axes[1];
  const Axis& columns = problem.axes[2];
  Values result(problem.result_size());
  for (int64_t y = 0; y < problem.y_size(); ++y) {
    const int64_t output = y % problem.outputs();
    const int64_t pixel = y / problem.outputs();
    for (int64_t w = output; w < problem.w_size(); w += problem.outputs()) {
      const int64_t input = output / problem.group_outputs * problem.group_inputs +
                            w / problem.outputs() % problem.group_inputs;
      const int64_t tap = w / problem.outputs() / problem.group_inputs;
      const int64_t row = pixel / columns.output % rows.output * rows.stride +
                          tap / columns.kernel * rows.dilation - rows.pad;
      const int64_t column = pixel % columns.output * columns.stride +
                             tap % columns.kernel * columns.dilation - columns.pad;
      if (row < 0 || row >= rows.input || column < 0 || column >= columns.input) continue;
      const int64_t sample = pixel / columns.output / rows.output;
      const int64_t x =
          ((sample * rows.input + row) * columns.input + column) * problem.inputs() + input;
      if (problem.pass == Pass::kFprop) result[y] += a[x] * b[w];
      if (problem.pass == Pass::kDgrad) result[x] += a[y] * b[w];
      if (problem.pass == Pass::kWgrad) result[w] += a[x] * b[y];
    }
  }
  return result;
}

Values small_integers(int64_t count) {
  static std::minstd_rand random;
  Values values(count);
  for (double& value : values)
    value = (random() % 2 == 0 ? 1 : -1) * static_cast<double>(1 + random() % 3);
  return values;
}

template <class T>
std::vector<T> converted(const Values& values) {
  std::vector<T> converted;
  for (const double value : values)
    converted.push_back(static_cast<T>(narrow<T>(static_cast<Accumulator<T>>(value))));
  return converted;
}

int right = 0;
int wrong = 0;

// The result has the operands' type, or int32.
template <class T>
void check(const Problem& problem, const Values& a, const Values& b, const Values& exact,
           const cpu::Pool& pool) {
  using Result = std::conditional_t<sizeof(T) == 1, int32_t, T>;
  const std::vector<T> operands[] = {converted<T>(a), converted<T>(b)};
  const std::vector<Result> expected = converted<Result>(exact);
  const double largest =
      std::abs(std::ranges::max(exact, {}, [](double v) { return std::abs(v); }));
  for (const auto& candidate :
       cpu::candidates(problem, cpu::this_hardware(cpu::current_isa(), pool.threads))) {
    if (!candidate.refusal.empty()) continue;
    const std::string name = candidate.full_name();
    std::vector<Result> result(exact.size());
    const DType type = sizeof(T) == 1 ? DType::kInt32 : problem.type;
    cpu::run(
        {problem, operands[0].data(), operands[1].data(), {.result = result.data(), .type = type}},
        candidate.plan, name, true, pool);

    bool agrees = true;
    for (size_t i = 0; i < exact.size(); ++i) {
      const double rounding = sizeof(T) == 2 ? std::abs(exact[i]) / 128 : 0;
      const double slack = name == "winograd" ? 1e-5 * largest + rounding : 0;
      agrees &= std::abs(static_cast<double>(widen(result[i])) - widen(expected[i])) <= slack;
    }
    ++(agrees ? right : wrong);
    if (!agrees) {
      std::printf("wrong: %s, %s, pass %d, type %d\n", name.c_str(),
                  cpu::describe(candidate.plan).c_str(), static_cast<int>(problem.pass),
                  static_cast<int>(problem.type));
    }
  }
}

}  // namespace

int main() {
  ThreadPool threads(3);
  for (const cpu::Isa& isa : cpu::built_isas()) {
    if (!isa.runs_here) continue;
    cpu::use_isa(isa.name);
    for (const Layer& layer : kLayers) {
      Problem problem = problem_of(layer);
      for (const Pass pass : {Pass::kFprop, Pass::kDgrad, Pass::kWgrad}) {
        problem.pass = pass;
        const Values a = small_integers(problem.a_size());
        const Values b = small_integers(problem.b_size());
        const Values exact = exact_result(problem, a, b);
        for (const DType type :
             {DType::kFloat32, DType::kFloat64, DType::kBFloat16, DType::kFloat16, DType::kInt8}) {
          problem.type = type;
          with_operand_type(type,
                            [&]<class T>(T) { check<T>(problem, a, b, exact, threads.view()); });
        }
      }
    }
    std::printf("after %s: %d right, %d wrong\n", std::string(isa.name).c_str(), right, wrong);
  }
  return wrong > 0 || right == 0;
}
