// A lease on the GPU for a program that does its own work there.
#pragma once

#include <functional>

#include "connection.hpp"
#include "tensors.hpp"

namespace schedd {

// Less urgent work stays paused until this goes out of scope, or until `hold_ms` have passed.
class [[nodiscard]] Hold {
 public:
  Hold(Hold&& other) noexcept = default;
  ~Hold() {
    try {
      release();
    } catch (...) {  // the daemon ends the hold by itself
    }
  }

  double hold_ms() const { return hold_ms_; }
  const Timing& timing() const { return timing_; }

  // How long it has been kept since the daemon cut it off, up to its release. Zero if it was not.
  double overrun_ms() const {
    const auto end = connection_ ? detail::Clock::now() : released_;
    return std::max(0.0, detail::Milliseconds(end - granted_).count() - hold_ms_);
  }

  // Ends it now, and gives `overrun_ms`. An overrun is also reported to the client's `on_overrun`.
  double release() {
    if (const auto connection = std::move(connection_)) {
      released_ = detail::Clock::now();
      connection->send({topic_, ""}, released_);
      if (overrun_ms() > 0) on_overrun_(overrun_ms());
    }
    return overrun_ms();
  }

 private:
  friend class Client;
  Hold() = default;

  std::shared_ptr<detail::Connection> connection_;  // until the release
  std::string topic_;
  std::function<void(double)> on_overrun_;
  double hold_ms_ = 0;
  Timing timing_;
  detail::Clock::time_point granted_, released_;
};

}  // namespace schedd
