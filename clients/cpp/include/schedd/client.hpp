// schedd's C++ client: jobs in shared memory and holds, over the local socket. See docs/cpp.md.
#pragma once

#include <cstdio>
#include <cstdlib>
#include <fstream>
#include <set>
#include <variant>

#include "connection.hpp"
#include "doorbell.hpp"
#include "errors.hpp"
#include "hold.hpp"
#include "tensors.hpp"

namespace schedd {

struct ClientOptions {
  std::string node{};     // by default $SCHEDD_NODE, or else the host name
  std::string socket{};   // a path; by default a unix:// URL in $SCHEDD_BROKER, or else the node's
  double timeout_s = 30;  // for each call, including any wait for the daemon
  // By default, a workload's first overrun is written to stderr.
  std::function<void(const std::string& workload, double overrun_ms)> on_overrun{};
};

struct JobOptions {
  std::optional<double> deadline_ms{};
  std::optional<double> timeout_s{};
  bool reset = false;  // start this client's state afresh
  std::optional<int64_t> seed{};
};

// It connects at its first call, and again after an outage. One thread at a time may use it.
class Client {
 public:
  // Rates and states are kept by `name`, so keep it the same from run to run.
  explicit Client(const std::string& name, ClientOptions options = {})
      : name_(checked(name)),
        options_(with_defaults(std::move(options))),
        prefix_("/dev/shm/schedd." + options_.node + "." + name_ + "."),
        connection_(std::make_shared<detail::Connection>(options_.node, options_.socket)) {
    std::ifstream("/proc/sys/kernel/random/boot_id") >> boot_id_;
    detail::remove_abandoned(prefix_);
  }

  // Gives the daemon's status once every workload is ready, whether or not its broker is.
  Json wait_ready(std::optional<double> timeout_s = {}) {
    const auto is_ready = [](const Json& status) {
      if (status.at("state") != "degraded") return status.at("state") == "ready";
      for (const auto& each : status.value("workloads", Json::object()))
        if (each.contains("partition") && each.at("ready") != true) return false;
      return true;
    };
    const auto seconds = timeout_s.value_or(options_.timeout_s);
    if (!connection_->wait_for(is_ready, detail::after(Clock::now(), seconds * 1e3)))
      throw timed_out(seconds);
    return connection_->status();
  }

  // It starts as zeros. Fill it in place, and leave it alone until the call returns or throws.
  template <class T>
  SharedArray<T> shared_array(const Shape& shape) const {
    return {std::make_shared<detail::Segment>(prefix_, detail::product(shape, sizeof(T))), shape,
            0};
  }

  // Runs one job. Throws a `JobError` for an outcome other than ok, and `Unavailable` for none.
  Result infer(const std::string& workload, const Inputs& inputs = {},
               const JobOptions& options = {}) {
    const auto job = begin(workload, options);
    const bool is_plain = !options.reset && !options.seed && options.deadline_ms.value_or(1) > 0;
    // If no outcome comes, these go with this call. The job then moves no state, and no later ring
    // overtakes it.
    auto scratch = std::move(scratch_);
    auto doorbell = doorbells_.extract(workload);
    std::string ring;
    submit(job, [&] {
      if (doorbell && !doorbell.mapped()->is_usable(*connection_)) doorbell = {};
      ring = doorbell && is_plain ? doorbell.mapped()->ring(inputs, prefix_) : "";
      if (served(workload).value("streams", false))
        throw JobRefused("bad_input", workload + " streams, and the C++ client takes no streams");
      if (!scratch || !scratch->exists()) scratch = std::make_unique<detail::Segment>(prefix_, 0);
      auto request = request_for(job, options);
      stage(inputs, *scratch, request);
      return Frame{topic("jobs", job) + "shm" + ring, serialised(request)};
    });
    auto outcome = await(job, "cancel", ring.empty() ? nullptr : doorbell.mapped().get());
    scratch_ = std::move(scratch);
    if (doorbell)
      doorbells_.insert(std::move(doorbell));
    else if (is_plain)
      open_doorbell(workload);
    if (auto* claimed = std::get_if<Result>(&outcome)) return std::move(*claimed);
    const auto& reply = std::get<Json>(outcome);
    if (reply.value("reason", "") == "state_lost") stepped_.erase(workload);
    throw_unless_ok(reply);
    Result result{{}, timing_of(reply)};
    if (result.timing.step) stepped_.insert(workload);
    for (const auto& each : reply.at("outputs").items())
      result.outputs.emplace(each.key(), Output(each.key(), reply, *scratch_));
    return result;
  }

  // Waits for an external workload's lease, and throws as `infer` does.
  Hold hold(const std::string& workload, const JobOptions& options = {}) {
    const auto job = begin(workload, options);
    submit(job,
           [&] { return Frame{topic("jobs", job) + "hold", request_for(job, options).dump()}; });
    const auto reply = std::get<Json>(await(job, "release"));
    throw_unless_ok(reply);
    Hold held;
    held.hold_ms_ = reply.at("hold_ms").get<double>();
    held.timing_ = timing_of(reply);
    const auto by_daemon = detail::after(job.sent, held.timing_.transit_ms + held.timing_.total_ms);
    held.granted_ = reply.at("timing").contains("transit_ms") ? by_daemon : Clock::now();
    held.topic_ = topic("jobs", job) + "release";
    held.on_overrun_ = [workload, report = options_.on_overrun](double ms) {
      report(workload, ms);
    };
    held.connection_ = connection_;
    return held;
  }

  // Gives the status once that mode is in force. Throws `JobRefused` if there is none of that name.
  Json set_mode(const std::string& mode, std::optional<double> timeout_s = {}) {
    auto job = begin("mode", {{}, timeout_s});
    job.workload = "(mode)";  // as its reply's topic has it
    const auto request = "schedd/" + options_.node + "/mode/" + name_ + "/" + job.id;
    submit(job, [&] { return Frame{request, mode.substr(0, 257)}; });  // no name is that long
    const auto reply = std::get<Json>(await(job, nullptr));
    throw_unless_ok(reply);
    const auto shows_it = [&, serial = connection_->serial()](const Json& status) {
      return status.value("switches", 0) >= reply.at("switches") || connection_->serial() != serial;
    };
    if (!connection_->wait_for(shows_it, job.give_up())) throw timed_out(job.timeout_s);
    return connection_->status();
  }

  Client(Client&&) = default;

 private:
  using Clock = detail::Clock;
  using Frame = detail::Frame;

  struct Job {
    std::string workload, id;
    double timeout_s;
    std::optional<double> deadline_ms;
    Clock::time_point sent;

    Clock::time_point give_up() const { return detail::after(sent, timeout_s * 1e3); }
  };

  static const std::string& checked(const std::string& name) {
    constexpr auto allowed = "ABCDEFGHIJKLMNOPQRSTUVWXYZabcdefghijklmnopqrstuvwxyz0123456789_-";
    if (name.empty() || name.size() > 64 || name.find_first_not_of(allowed) != std::string::npos)
      throw std::invalid_argument("'" + name +
                                  "' cannot be a name: use 1 to 64 letters, digits, '_' or '-'");
    return name;
  }

  static ClientOptions with_defaults(ClientOptions options) {
    const auto variable = [](const char* key) {
      const char* value = std::getenv(key);
      return std::string(value ? value : "");
    };
    if (options.node.empty()) options.node = variable("SCHEDD_NODE");
    if (options.node.empty()) {
      char host[256] = {};
      ::gethostname(host, sizeof host - 1);
      options.node.assign(host, std::strcspn(host, "."));
    }
    checked(options.node);
    const std::string scheme = "unix://", url = variable("SCHEDD_BROKER");
    if (options.socket.empty() && url.rfind(scheme, 0) == 0) options.socket = url;
    if (options.socket.rfind(scheme, 0) == 0) options.socket.erase(0, scheme.size());
    if (!options.on_overrun)
      options.on_overrun = [told = std::make_shared<std::set<std::string>>()](
                               const std::string& workload, double ms) {
        if (told->insert(workload).second)
          std::fprintf(
              stderr,
              "schedd: a hold of %s overran by %.3g ms: do less in it, or raise its run_ms\n",
              workload.c_str(), ms);
      };
    return options;
  }

  Job begin(const std::string& workload, const JobOptions& options) {
    return {checked(workload), session_ + "-" + std::to_string(jobs_++),
            options.timeout_s.value_or(options_.timeout_s), options.deadline_ms, Clock::now()};
  }

  // Up to its encoding.
  std::string topic(const char* kind, const Job& job) const {
    return "schedd/" + options_.node + "/" + kind + "/" + job.workload + "/" + name_ + "/" +
           job.id + "/";
  }

  Json request_for(const Job& job, const JobOptions& options) const {
    Json request;
    request["sent_ns"] = std::chrono::nanoseconds(job.sent.time_since_epoch()).count();
    request["boot_id"] = boot_id_;
    request["session"] = session_;
    if (options.deadline_ms) request["deadline_ms"] = std::max(0.0, *options.deadline_ms);
    if (options.seed) request["seed"] = *options.seed;
    if (options.reset) request["reset"] = true;
    if (stepped_.count(job.workload)) request["continues"] = true;
    return request;
  }

  // Says where each input is, after copying those that the daemon cannot read in place.
  void stage(const Inputs& inputs, detail::Segment& scratch, Json& request) const {
    size_t end = 0;
    scratch.share_with(connection_->group());
    auto& handles = request["inputs"] = Json::object();
    for (const auto& [name, input] : inputs) {
      auto& handle = handles[name] = input.text_;
      if (!handle.is_null()) continue;
      if (input.lies_under(prefix_)) {
        input.segment_->share_with(connection_->group());
        handle["segment"] = input.segment_->name;
        handle["offset"] = input.offset();
      } else {
        const auto offset = input.bytes_ ? detail::aligned(end) : end;
        scratch.write(input.data_, input.bytes_, offset);
        end = offset + input.bytes_;
        handle["segment"] = scratch.name;
        handle["offset"] = offset;
      }
      handle["dtype"] = input.dtype_;
      handle["shape"] = input.shape_;
      handle["stable"] = true;
    }
    request["outputs"]["segment"] = scratch.name;
    request["outputs"]["offset"] = end;
  }

  // Once a daemon serves. The frame is made anew for each connection that it is tried on.
  template <class Make>
  void submit(const Job& job, Make make_frame) {
    const auto serves = [](const Json& status) {
      const auto& state = status.at("state").get_ref<const std::string&>();
      return state != "starting" && state != "offline";
    };
    while (connection_->wait_for(serves, job.give_up())) {
      if (connection_->send(make_frame(), job.give_up())) return;
      if (Clock::now() >= job.give_up()) break;
    }
    throw timed_out(job.timeout_s);
  }

  // The daemon's reply, or the result that was claimed. At a timeout, `withdrawal` is sent.
  std::variant<Json, Result> await(const Job& job, const char* withdrawal,
                                   detail::Doorbell* rung = nullptr) {
    const auto result = topic("results", job);
    const auto give_up = job.give_up();
    // It polls at first, because waking a thread can take longer than the rest of a trip.
    const auto polls_ms = std::max(poll_ms(job.workload), rung ? rung->poll_ms() : 0);
    const auto sleep_from = std::min(give_up, detail::after(Clock::now(), polls_ms));
    const auto due = claim_by(job);
    for (auto now = Clock::now();; now = Clock::now()) {
      const int wake = rung ? rung->drain() : -1;
      if (rung && rung->is_done_by(std::min(sleep_from, detail::after(now, 0.05)))) {
        if (Clock::now() <= due)  // a late job's outcome is the daemon's to give
          if (auto claimed = rung->claim(job.sent)) return std::move(*claimed);
        rung = nullptr;
      }
      while (const auto frame = connection_->next())
        if (frame->topic.rfind(result, 0) == 0) return Json::parse(frame->payload);
      if (!connection_->connected())
        throw Unavailable("no reply will come: " + connection_->situation());
      if (now >= sleep_from && !connection_->ready(POLLIN, give_up, wake)) break;
    }
    if (withdrawal) connection_->send({topic("jobs", job) + withdrawal, ""}, give_up);
    throw timed_out(job.timeout_s);
  }

  // At most once a second, as the daemon may have no room for it.
  void open_doorbell(const std::string& workload) {
    if (!served(workload).value("armed", false) || Clock::now() < reopen_[workload]) return;
    reopen_[workload] = detail::after(Clock::now(), 1000);
    const auto hello = "schedd/" + options_.node + "/doorbells/" + workload + "/" + name_;
    if (auto doorbell = detail::Doorbell::open(*connection_, hello, served(workload)))
      doorbells_[workload] = std::move(doorbell);
  }

  // Its entry in the latest status, or an empty one.
  const Json& served(const std::string& workload) const {
    static const auto none = Json::object();
    const auto& status = connection_->status();
    const bool is_known = status.contains("workloads") && status["workloads"].contains(workload);
    return is_known ? status["workloads"][workload] : none;
  }

  Clock::time_point claim_by(const Job& job) const {
    const auto& entry = served(job.workload);
    const auto most_ms = entry.value("armed", false) ? entry.value("deadline_ms", 0.0) : 0.0;
    return detail::after(job.sent, std::min(most_ms, job.deadline_ms.value_or(most_ms)));
  }

  // How soon a short critical job on a GPU is back.
  double poll_ms(const std::string& workload) const {
    const auto& entry = served(workload);
    const auto run_ms = entry.value("run_ms", 0.0);
    const bool is_short = run_ms > 0 && run_ms <= 5 && entry.value("class", "") == "critical" &&
                          entry.value("kind", "") == "model" &&
                          connection_->status().value("device", "") != "cpu";
    return is_short ? run_ms + 1.5 : 0;
  }

  static std::string serialised(const Json& request) {
    try {
      return request.dump();
    } catch (const Json::type_error& error) {
      throw JobRefused("bad_input", std::string("expected text in UTF-8; got: ") + error.what());
    }
  }

  static void throw_unless_ok(const Json& reply) {
    const auto& status = reply.at("status");
    if (status == "ok") return;
    const auto reason = reply.value("reason", ""), text = reply.value("detail", "");
    if (status == "refused") throw JobRefused(reason, text);
    if (status == "expired") throw JobExpired(reason, text);
    throw JobFailed(reason, text);
  }

  static Timing timing_of(const Json& reply) {
    const auto& given = reply.at("timing");
    const auto ms = [&](const char* key) { return given.value(key, 0.0); };
    Timing timing{ms("queue_ms"),
                  ms("run_ms"),
                  ms("paused_ms"),
                  ms("total_ms"),
                  ms("transit_ms"),
                  given.value("late", false),
                  {}};
    if (given.contains("step")) timing.step = given["step"].get<uint64_t>();
    return timing;
  }

  Unavailable timed_out(double seconds) const {
    return Unavailable("nothing came in " + Json(seconds).dump() +
                       " s: " + connection_->situation());
  }

  std::string name_;
  ClientOptions options_;
  std::string prefix_, boot_id_, session_ = detail::random_token();
  std::shared_ptr<detail::Connection> connection_;
  std::unique_ptr<detail::Segment> scratch_;  // for outputs, and for inputs that were copied
  std::set<std::string> stepped_;             // the workloads that should have a state of its
  std::map<std::string, std::unique_ptr<detail::Doorbell>> doorbells_;  // by workload
  std::map<std::string, Clock::time_point> reopen_;
  uint64_t jobs_ = 0;
};

}  // namespace schedd
