// Frames to and from the daemon's socket, and its latest status.
#pragma once

#include <endian.h>
#include <poll.h>
#include <sys/socket.h>
#include <sys/un.h>

#include <array>
#include <chrono>
#include <cstring>
#include <thread>
#include <vector>

#include "tensors.hpp"

namespace schedd::detail {

using Clock = std::chrono::steady_clock;  // CLOCK_MONOTONIC, as the daemon's is
using Milliseconds = std::chrono::duration<double, std::milli>;

inline Clock::time_point after(Clock::time_point start, double ms) {
  const Milliseconds bounded(ms < 1e12 ? std::max(ms, 0.0) : 1e12);
  return start + std::chrono::duration_cast<Clock::duration>(bounded);
}

struct Frame {
  std::string topic, payload;

  std::string bytes() const {
    const uint32_t lengths[] = {htole32(static_cast<uint32_t>(topic.size())),
                                htole32(static_cast<uint32_t>(payload.size()))};
    return std::string(reinterpret_cast<const char*>(lengths), 8) + topic + payload;
  }
};

class Connection {
 public:
  // With no `path`, it looks where a daemon of that node makes its socket.
  Connection(const std::string& node, const std::string& path) : node_(node), paths_{path} {
    if (!path.empty()) return;
    paths_ = {user_folder_ + node + ".sock", "/run/schedd/" + node + ".sock"};
    if (!::access("/run/schedd", W_OK)) std::swap(paths_[0], paths_[1]);
  }

  bool connected() const { return static_cast<bool>(socket_); }
  uint64_t serial() const { return serial_; }  // it changes with each new connection
  const Json& status() const { return status_; }
  // The group through which a daemon of another user reads this client's segments.
  std::optional<gid_t> group() const { return group_; }

  // Connects, again if need be, until the status is one that it wants. False at `give_up`.
  template <class Condition>
  bool wait_for(Condition is_wanted, Clock::time_point give_up) {
    while (true) {
      if (!socket_) connect();
      while (next()) {
      }  // replies to calls that gave up
      if (!status_.is_null() && is_wanted(status_)) return true;
      const auto now = Clock::now();
      if (now >= give_up) return false;
      if (socket_)
        ready(POLLIN, give_up);
      else
        std::this_thread::sleep_until(std::min(give_up, after(now, 20)));
    }
  }

  // False if the daemon did not get the whole of it, and so has no job.
  bool send(const Frame& message, Clock::time_point give_up) {
    const auto frame = message.bytes();
    for (size_t done = 0; socket_ && done < frame.size();) {
      const auto sent = ::send(socket_.get(), &frame[done], frame.size() - done, MSG_NOSIGNAL);
      if (sent >= 0)
        done += static_cast<size_t>(sent);
      else if (errno != EAGAIN)
        close(hung_up);
      else if (!ready(POLLOUT, give_up))
        close("the daemon does not read from its socket");
    }
    return connected();
  }

  // Sends a frame with descriptors on a new connection to the same daemon. None if that fails.
  Descriptor hand_over(const Frame& message, std::array<int, 2> descriptors) const {
    auto frame = message.bytes();
    iovec data{frame.data(), frame.size()};
    alignas(cmsghdr) char control[CMSG_SPACE(sizeof descriptors)] = {};
    msghdr whole{};
    whole.msg_iov = &data;
    whole.msg_iovlen = 1;
    whole.msg_control = control;
    whole.msg_controllen = sizeof control;
    auto* rights = CMSG_FIRSTHDR(&whole);
    rights->cmsg_level = SOL_SOCKET;
    rights->cmsg_type = SCM_RIGHTS;
    rights->cmsg_len = CMSG_LEN(sizeof descriptors);
    std::memcpy(CMSG_DATA(rights), descriptors.data(), sizeof descriptors);
    auto fresh = dial();
    const auto sent = ::sendmsg(fresh.get(), &whole, MSG_NOSIGNAL);
    return sent == static_cast<ssize_t>(frame.size()) ? std::move(fresh) : Descriptor();
  }

  // The next frame that is not a status, if one has come.
  std::optional<Frame> next() {
    while (socket_) {
      if (auto frame = take()) {
        // A status comes first, and names the node. A socket that was named may be any node's.
        if (!status_.is_null() && frame->topic != status_topic_) return frame;
        status_topic_ = frame->topic;
        status_ = Json::parse(frame->payload);
        continue;
      }
      char chunk[16384];
      const auto size = ::recv(socket_.get(), chunk, sizeof chunk, 0);
      if (size > 0)
        unread_.append(chunk, static_cast<size_t>(size));
      else if (!size || errno != EAGAIN)
        close(hung_up);
      else
        break;
    }
    return std::nullopt;
  }

  // False once `give_up` has passed. It may return early, as at a signal, or if `other` is
  // readable.
  bool ready(short event, Clock::time_point give_up, int other = -1) const {
    const auto now = Clock::now();
    if (now >= give_up) return false;
    const auto ns = std::chrono::nanoseconds(give_up - now).count();
    const timespec left{ns / 1'000'000'000, ns % 1'000'000'000};
    pollfd watched[] = {{socket_.get(), event, 0}, {other, POLLIN, 0}};
    ::ppoll(watched, 2, &left, nullptr);
    return true;
  }

  std::string situation() const {
    if (!socket_) return problem_;
    if (status_.is_null()) return "the daemon does not answer on its socket";
    return "node '" + node_ + "' is " + status_.value("state", "");
  }

 private:
  static constexpr auto hung_up = "the daemon closed its socket: it is offline, or has no room";

  void connect() {
    problem_ = "no connection to the socket at";
    for (const auto& path : paths_) {
      const auto why = connect_to(path);
      if (socket_) return;
      problem_ += (&path == &paths_[0] ? " " : " or ") + path + " (" + why + ")";
    }
  }

  // Gives the reason if it fails.
  std::string connect_to(const std::string& path) {
    struct stat info;
    // Anyone may make a folder in /tmp, and put a false daemon's socket in it.
    const auto folder = user_folder_.substr(0, user_folder_.size() - 1);
    if (path.rfind(user_folder_, 0) == 0) {
      if (::lstat(folder.c_str(), &info)) return describe(errno);
      if (info.st_uid != ::geteuid() || info.st_mode & 022)
        return "its folder is open to another user";
    }
    if (path.size() >= sizeof address_.sun_path) return describe(ENAMETOOLONG);
    address_ = {AF_UNIX, {}};
    path.copy(address_.sun_path, path.size());
    if (!(socket_ = dial())) {
      const int code = errno;
      return describe(code) + (code == EACCES ? ", so join its group" : "");
    }
    ++serial_;
    group_.reset();
    if (!::stat(path.c_str(), &info) && info.st_mode & 020) group_ = info.st_gid;
    return "";
  }

  Descriptor dial() const {
    Descriptor fresh(::socket(AF_UNIX, SOCK_STREAM | SOCK_NONBLOCK | SOCK_CLOEXEC, 0));
    const auto* address = reinterpret_cast<const sockaddr*>(&address_);
    if (!fresh || ::connect(fresh.get(), address, sizeof address_)) return Descriptor();
    return fresh;
  }

  void close(std::string why) {
    problem_ = std::move(why);
    socket_ = Descriptor();
    status_ = nullptr;
    unread_.clear();
  }

  std::optional<Frame> take() {
    uint32_t lengths[2];
    if (unread_.size() < sizeof lengths) return std::nullopt;
    std::memcpy(lengths, unread_.data(), sizeof lengths);
    const size_t topic = le32toh(lengths[0]), payload = le32toh(lengths[1]);
    if (unread_.size() < 8 + topic + payload) return std::nullopt;
    Frame frame{unread_.substr(8, topic), unread_.substr(8 + topic, payload)};
    unread_.erase(0, 8 + topic + payload);
    return frame;
  }

  const std::string user_folder_ = "/tmp/schedd-" + std::to_string(::geteuid()) + "/";
  const std::string node_;
  std::vector<std::string> paths_;
  sockaddr_un address_{};
  Descriptor socket_;
  uint64_t serial_ = 0;
  std::string status_topic_, unread_, problem_ = "not connected yet";
  Json status_;
  std::optional<gid_t> group_;
};

}  // namespace schedd::detail
