// Times libtorch's own LSTM beside the same module under a plan.
//
//   lstm [STEPS BATCH HIDDEN [PLAN LAYER]]
//
// Without a plan file, the layer is tuned in its first call.
#include <torch/nn/modules/rnn.h>
#include <torchplan/plan.h>

#include <algorithm>
#include <chrono>
#include <iostream>

int main(int count, char** arguments) try {
  const auto size = [&](int at, std::int64_t usual) {
    return count > at ? std::stoll(arguments[at]) : usual;
  };
  const torchplan::Plan plan = count > 5 ? torchplan::Plan::load(arguments[4]) : torchplan::Plan();
  const std::string layer = count > 5 ? arguments[5] : "lstm";
  const torch::NoGradGuard no_grad;
  torch::nn::LSTM lstm(torch::nn::LSTMOptions(size(3, 128), size(3, 128)).num_layers(2));
  lstm->eval();
  const torch::Tensor input = torch::randn({size(1, 20), size(2, 1), size(3, 128)});

  const std::function<torch::Tensor()> rivals[] = {
      [&] { return std::get<0>(lstm->forward(input)); },
      [&] { return std::get<0>(plan.run(layer, lstm, input)); }};
  const float difference = (rivals[0]() - rivals[1]()).abs().max().item<float>();

  constexpr int kRounds = 51;
  std::vector<double> times[2];
  for (int turn = 0; turn < 2 * kRounds; ++turn) {
    const auto start = std::chrono::steady_clock::now();
    rivals[turn % 2]();
    const std::chrono::duration<double, std::micro> time = std::chrono::steady_clock::now() - start;
    times[turn % 2].push_back(time.count());
  }
  for (std::vector<double>& each : times) std::ranges::sort(each);
  const double stock = times[0][kRounds / 2], planned = times[1][kRounds / 2];
  std::cout << plan.report() << "libtorch " << stock << " us, planned " << planned << " us ("
            << stock / planned << "x), difference " << difference << "\n";
} catch (const std::exception& error) {
  std::cerr << "Error: " << error.what() << "\n";
  return 1;
}
