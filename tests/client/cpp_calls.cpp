// Calls the daemon that test_cpp.py runs, and says on stdout when to kill and to start it.
#include <csignal>
#include <filesystem>
#include <iostream>
#include <schedd/client.hpp>

using namespace std::chrono_literals;
using schedd::Reason;
using Floats = std::vector<float>;

#define CHECK(...) \
  if (!(__VA_ARGS__)) throw std::logic_error("line " + std::to_string(__LINE__) + ": " #__VA_ARGS__)

template <class Kind, class Call>
Kind thrown(Call call) {
  try {
    call();
  } catch (const Kind& error) {
    return error;
  }
  throw std::logic_error("nothing was thrown");
}
#define THROWN(Kind, ...) thrown<Kind>([&] { (void)(__VA_ARGS__); })

bool says(const std::exception& error, const char* text) { return std::strstr(error.what(), text); }

void tensors_and_text(schedd::Client& client) {
  const auto ring = client.shared_array<float>({3, 2});
  std::copy_n(Floats{1, 2, 3, 4, 5, 6}.data(), 6, ring.begin());
  const auto pick = [&](schedd::Input x, int64_t index, schedd::Input text) {
    return client.infer("pick", {{"x", x}, {"index", {&index, {1}}}, {"text", text}});
  };
  const std::string odd("gr\u00fc\u00df\0\"", 8);
  const auto first = pick(ring.slice(2), 1, odd);
  CHECK(pick({Floats{7, 8}, {2}}, 0, "")["y"].values<float>() == Floats{7});
  CHECK(first["y"].values<float>() == Floats{6} && first["y"].shape() == schedd::Shape{1});
  CHECK(first["said"].text() == odd && first["said"].shape() == schedd::Shape{1});
  CHECK(first["positive"].data<bool>()[1] && first["half"].data<schedd::Float16>()->bits == 0x4500);
  CHECK(first.timing.run_ms > 0 && !first.timing.step);
  CHECK(says(THROWN(schedd::Error, first["y"].data<double>()), "y is float32"));
  CHECK(says(THROWN(schedd::Error, first["z"]), "choose from half"));
  THROWN(std::invalid_argument, schedd::Input(Floats{1}, {2}));
  THROWN(std::invalid_argument, client.infer("a/b"));

  CHECK(THROWN(schedd::JobFailed, pick(ring.slice(0), 9, "")).reason == Reason::model_error);
  CHECK(THROWN(schedd::JobRefused, pick(ring, 0, "")).reason == Reason::bad_input);
  CHECK(says(THROWN(schedd::JobRefused, pick(ring.slice(0), 0, "\xff")), "UTF-8"));
  CHECK(says(THROWN(schedd::JobRefused, pick(schedd::Input::file("GIF", 3), 0, "")), "'x'"));
  CHECK(THROWN(schedd::JobRefused, client.infer("pik")).reason == Reason::unknown_workload);

  // An array of another client is copied, and so is one whose segment has been removed.
  CHECK(pick(schedd::Client("other").shared_array<float>({2}), 0, "")["y"].values<float>()[0] == 0);
  CHECK(pick(ring.slice(0), 0, "")["y"].values<float>() == Floats{1});
  const auto own = "/dev/shm/schedd." + std::string(std::getenv("SCHEDD_NODE")) + ".cpp.";
  int removed = 0;
  for (const auto& each : std::filesystem::directory_iterator("/dev/shm"))
    removed += each.path().string().rfind(own, 0) == 0 && std::filesystem::remove(each);
  CHECK(removed == 2 && pick(ring.slice(1), 0, "")["y"].values<float>() == Floats{3});
}

// Each result must come while the daemon is stopped. Gives how many jobs ended ok.
int doorbells_and_modes() {
  schedd::Client client("ringing");
  const pid_t daemon = client.wait_ready()["pid"];
  int jobs = 0;
  const auto usually = [&](const char* workload, const schedd::Inputs& inputs,
                           schedd::JobOptions options = {}) {
    const auto result = client.infer(workload, inputs, options);
    return ++jobs, result;
  };
  // The daemon answers a seeded job itself, and has armed the worker before it refuses the next.
  const auto settle = [&](const char* workload, const schedd::Inputs& inputs) {
    usually(workload, inputs, {{}, {}, false, 1});
    THROWN(schedd::JobRefused, client.infer("unknown"));
  };
  const auto prime = [&](const char* workload, const schedd::Inputs& inputs) {
    for (int job = 0; job < 4; ++job) settle(workload, inputs), usually(workload, inputs);
    return usually(workload, inputs);
  };
  const auto while_stopped = [&](const char* workload, const schedd::Inputs& inputs,
                                 schedd::JobOptions options = {}) {
    ::kill(daemon, SIGSTOP);
    const std::shared_ptr<void> resume(nullptr, [&](void*) { ::kill(daemon, SIGCONT); });
    return usually(workload, inputs, options);
  };

  const auto frames = client.shared_array<float>({2, 20'000});
  const auto step = [&](size_t frame, float gain) {
    return schedd::Inputs{{"x", frames.slice(frame)}, {"gain", {Floats{gain}, {1}}}};
  };
  prime("armed", step(0, 0));
  prime("armed", step(1, 0));
  frames[7] = 1;
  frames[20'007] = 10;
  settle("armed", step(0, 0));
  CHECK(while_stopped("armed", step(0, 2))["total"].values<float>() == Floats{2});
  settle("armed", step(0, 0));
  const auto second = while_stopped("armed", step(1, 3));
  CHECK(second["total"].values<float>() == Floats{32} && second["peak"].values<float>()[0] == 10);
  CHECK(second.timing.step == 22u && second.timing.run_ms > 0 && second.timing.transit_ms > 0);

  const auto picture = [](uint8_t level) {
    return schedd::Inputs{{"x", {std::vector<uint8_t>(6 * 8 * 3, level), {6, 8, 3}}}};
  };
  const auto placement = prime("framed", picture(1))["placement"].values<float>();
  settle("framed", picture(1));
  const auto framed = while_stopped("framed", picture(9));
  CHECK(framed["y"].values<uint8_t>() == std::vector<uint8_t>(12, 9));
  CHECK(framed["placement"].values<float>() == placement && placement[4] == 8);

  // A ring gets round neither a mode nor a deadline.
  CHECK(THROWN(schedd::JobRefused, client.set_mode("asleep")).reason == Reason::bad_input);
  CHECK(THROWN(schedd::JobRefused, client.set_mode("")).reason == Reason::bad_input);
  CHECK(client.set_mode("blind")["mode"] == "blind");
  CHECK(THROWN(schedd::JobRefused, usually("framed", picture(1))).reason == Reason::inactive);
  CHECK(usually("armed", step(0, 1))["total"].values<float>() == Floats{33});
  CHECK(says(THROWN(schedd::Unavailable, while_stopped("armed", step(0, 100), {1e-6, 0.3})),
             "nothing came"));
  CHECK(usually("armed", step(0, 1))["total"].values<float>() == Floats{34});
  return jobs;
}

int main() try {
  std::vector<std::string> overran;
  schedd::ClientOptions options;
  options.timeout_s = 200;
  options.on_overrun = [&](const std::string& workload, double) { overran.push_back(workload); };
  schedd::Client client("cpp", options);
  CHECK(client.wait_ready()["workloads"].contains("sum"));
  tensors_and_text(client);
  std::cout << doorbells_and_modes() << std::endl;

  const auto x = client.shared_array<float>({1});
  const auto add = [&](float value, schedd::JobOptions job = {}) {
    x[0] = value;
    return client.infer("sum", {{"x", x}}, job)["total"].data<float>()[0];
  };
  schedd::JobOptions afresh, hurried, impatient;
  afresh.reset = true;
  hurried.deadline_ms = 1000;
  impatient.timeout_s = 0.05;
  CHECK(add(1) == 1 && add(2) == 3 && add(4, afresh) == 4);
  {
    const auto hold = client.hold("long");
    CHECK(says(THROWN(schedd::Unavailable, add(100, impatient)), "nothing came in 0.05 s"));
    THROWN(schedd::Unavailable, client.hold("idle", impatient));
  }
  CHECK(add(1) == 5 && overran.empty());  // the hold was released, and the lost step moved nothing
  {
    const auto hold = client.hold("brief");
    std::this_thread::sleep_for(30ms);
    CHECK(hold.hold_ms() == 10 && hold.overrun_ms() >= 20 && overran.empty());
  }
  CHECK(overran == std::vector<std::string>{"brief"});

  const int64_t many = 1'000'000'000;
  const schedd::Inputs endless{{"turns", {&many, {1}}}};
  CHECK(THROWN(schedd::JobExpired, client.infer("loop", endless, hurried)).reason ==
        Reason::deadline);
  {
    const auto hold = client.hold("long");
    std::cout << "kill" << std::endl;
    CHECK(says(THROWN(schedd::Unavailable, add(100)), "no reply will come"));
  }
  CHECK(says(THROWN(schedd::Unavailable, add(1, impatient)), "no connection to the socket at"));
  std::cout << "start" << std::endl;
  client.wait_ready();
  CHECK(THROWN(schedd::JobRefused, add(1)).reason == Reason::state_lost);
  CHECK(add(2) == 2);
} catch (const std::exception& error) {
  std::cerr << error.what() << '\n';
  return 1;
}
