// For cpp_client.py. For each line "WORKLOAD VALUES JOBS PERIOD_US" it prints each job's ms.
#include <iostream>
#include <schedd/client.hpp>

int main() {
  schedd::Client client("cpp");
  std::map<std::string, schedd::SharedArray<float>> arrays;
  std::string workload;
  for (size_t values, jobs, period_us; std::cin >> workload >> values >> jobs >> period_us;) {
    if (!arrays.count(workload)) arrays.emplace(workload, client.shared_array<float>({values}));
    const auto& x = arrays.at(workload);
    std::vector<double> times;
    const auto first = std::chrono::steady_clock::now();
    for (size_t job = 0; job < jobs; ++job) {
      std::this_thread::sleep_until(first + std::chrono::microseconds(job * period_us));
      x[0] = static_cast<float>(job);
      const auto start = std::chrono::steady_clock::now();
      const auto result = client.infer(workload, {{"x", x}});
      const std::chrono::duration<double, std::milli> took =
          std::chrono::steady_clock::now() - start;
      if (result["y"].data<float>()[0] != -x[0]) throw std::runtime_error("a wrong result");
      times.push_back(took.count());
    }
    std::cout << nlohmann::json(times) << std::endl;
  }
}
