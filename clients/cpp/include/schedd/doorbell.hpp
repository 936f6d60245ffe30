// Starts a job in an armed worker and claims its result, as docs/protocol.md describes.
#pragma once

#include <semaphore.h>

#include "connection.hpp"
#include "tensors.hpp"

namespace schedd::detail {

// For one job at a time. After a job that got no outcome, it must not be rung again.
class Doorbell {
 public:
  // None if the system has no room for one. Jobs are then just slower.
  static std::unique_ptr<Doorbell> open(Connection& daemon, const std::string& topic,
                                        const Json& served) {
    std::unique_ptr<Doorbell> self(new Doorbell(daemon.serial()));
    const Json hello{
        {"id", self->id_}, {"inputs", room(served)}, {"outputs", served.value("outputs", empty())}};
    self->inputs_ = self->lay_out(hello["inputs"], max_copied_bytes);
    self->outputs_ = self->lay_out(hello["outputs"], SIZE_MAX);
    const Descriptor file(::memfd_create("schedd-doorbell", MFD_ALLOW_SEALING | MFD_CLOEXEC));
    int ends[2];
    if (!file || ::posix_fallocate(file.get(), 0, static_cast<off_t>(self->size_)) ||
        ::fcntl(file.get(), F_ADD_SEALS, F_SEAL_SHRINK | F_SEAL_GROW) ||
        ::socketpair(AF_UNIX, SOCK_STREAM | SOCK_CLOEXEC, 0, ends))
      return nullptr;
    self->wake_ = Descriptor(ends[0]);
    const Descriptor theirs(ends[1]);
    self->page_ = ::mmap(nullptr, self->size_, PROT_READ | PROT_WRITE, MAP_SHARED | MAP_POPULATE,
                         file.get(), 0);
    if (self->page_ == MAP_FAILED) return nullptr;
    self->connection_ = daemon.hand_over({topic, hello.dump()}, {file.get(), theirs.get()});
    return self->connection_ ? std::move(self) : nullptr;
  }

  ~Doorbell() {
    if (page_ != MAP_FAILED) ::munmap(page_, size_);
  }

  bool is_usable(const Connection& daemon) const {
    return serial_ == daemon.serial() && !is_broken_ && keys_.size() < keys && !load(closed);
  }

  // Gives what the job's topic must end with, which is nothing if these inputs cannot be rung.
  std::string ring(const Inputs& inputs, const std::string& prefix) {
    uint64_t in_place = 0, in_page = 0;
    std::string form;
    for (const auto& [name, input] : inputs) {
      const auto found = inputs_.find(name);
      if (found == inputs_.end() || found->second.bit >= 64 || found->second.is_sound ||
          input.dtype_.empty() || input.dtype_ == "file")
        return "";
      const auto& room = found->second;
      form += std::to_string(room.bit) + input.dtype_;
      for (const auto size : input.shape_) form += "," + std::to_string(size);
      if (input.bytes_ >= worth_leaving_in_place && input.lies_under(prefix)) {
        in_place |= uint64_t{1} << room.bit;
        form += input.segment_->name + "+" + std::to_string(input.offset());
      } else if (room.offset && input.bytes_ <= room.bytes) {
        in_page |= uint64_t{1} << room.bit;
        std::copy_n(input.data_, input.bytes_, at(room.offset));
      } else {
        return "";
      }
      form += ";";
    }
    const uint64_t key = keys_.emplace(form, keys_.size()).first->second;
    ::sem_init(token(), 1, 1);
    __atomic_store_n(word(bell), ++number_ * keys + key, __ATOMIC_RELEASE);
    const bool is_expected = load(polling);
    tell(wake_, "!", 1);
    // If the worker does not expect the job, nor does the daemon, which may have to preempt.
    if (!is_expected) tell(connection_, "\0\0\0\0\0\0\0", 8);
    auto suffix = "?ring=" + id_;
    for (const auto each : {number_, key, in_place, in_page, token_})
      suffix += "." + std::to_string(each);
    return suffix;
  }

  bool is_done_by(Clock::time_point end) const {
    do {
      if (load(done) == number_) return true;
    } while (Clock::now() < end);
    return false;
  }

  // Reads the worker's wake-ups, and gives what to wait on for the next. -1 if none can come.
  int drain() {
    char wakeups[256];
    const auto size = ::recv(wake_.get(), wakeups, sizeof wakeups, MSG_DONTWAIT);
    is_broken_ |= !size || (size < 0 && errno != EAGAIN);
    return is_broken_ ? -1 : wake_.get();
  }

  // Once it is done, and in time. None if the daemon was first, and so replies.
  std::optional<Result> claim(Clock::time_point sent) {
    if (::sem_trywait(token())) return std::nullopt;
    token_ ^= 1;  // the daemon has yet to find that one taken
    Result result;
    for (const auto& [name, room] : outputs_) {
      auto& output =
          result.outputs.emplace(name, Output(name, room.dtype, room.shape)).first->second;
      std::copy_n(at(room.offset), room.bytes, output.bytes_.get());
    }
    const auto time = [&](Word which) {
      return Clock::time_point(std::chrono::nanoseconds(load(which)));
    };
    result.timing.transit_ms = Milliseconds(time(began_ns) - sent).count();
    result.timing.run_ms = Milliseconds(time(ended_ns) - time(began_ns)).count();
    result.timing.total_ms = result.timing.run_ms;
    if (load(step)) result.timing.step = load(step);
    if (result.timing.run_ms < 0.1) poll_ms_ = 0.15;
    return result;
  }

  // A client that slept through a tiny run would find the daemon on its core, booking the job.
  double poll_ms() const { return poll_ms_; }

 private:
  enum Word { bell = 0, done = 16, began_ns, ended_ns, step, polling, closed = 33 };
  static constexpr size_t keys = 256, max_copied_bytes = 1 << 20;
  static constexpr size_t worth_leaving_in_place = 64 << 10;  // what a GPU's worker pins

  struct Room {
    std::string dtype;
    Shape shape;
    size_t bytes, bit, offset;  // the offset is 0 if the page has no room for it
    bool is_sound;
  };

  explicit Doorbell(uint64_t serial) : serial_(serial) {}

  static Json empty() { return Json::object(); }

  static size_t bytes_of(const Json& spec) {
    return product(spec.at("shape").get<Shape>(), item_bytes(spec.at("dtype")));
  }

  // Each input in the form that takes the most bytes.
  static Json room(const Json& served) {
    auto inputs = served.value("inputs", empty());
    const auto pictures = served.value("pictures", empty());
    for (const auto& each : pictures.items())
      for (const auto& frame : each.value().value("frames", Json::array()))
        if (bytes_of(frame) > bytes_of(inputs.at(each.key()))) inputs[each.key()] = frame;
    return inputs;
  }

  std::map<std::string, Room> lay_out(const Json& specs, size_t most_bytes) {
    std::map<std::string, Room> rooms;
    for (const auto& each : specs.items()) {
      const auto& spec = each.value();
      const size_t bytes = bytes_of(spec), offset = bytes <= most_bytes ? aligned(size_) : 0;
      if (offset) size_ = offset + bytes;
      rooms.emplace(each.key(), Room{spec.at("dtype"), spec.at("shape").get<Shape>(), bytes,
                                     rooms.size(), offset, spec.contains("sample_rate")});
    }
    return rooms;
  }

  void tell(const Descriptor& socket, const char* bytes, size_t size) {
    is_broken_ |= ::send(socket.get(), bytes, size, MSG_DONTWAIT | MSG_NOSIGNAL) < 0;
  }

  char* at(size_t offset) const { return static_cast<char*>(page_) + offset; }
  uint64_t* word(Word which) const { return static_cast<uint64_t*>(page_) + which; }
  uint64_t load(Word which) const { return __atomic_load_n(word(which), __ATOMIC_ACQUIRE); }
  sem_t* token() const { return static_cast<sem_t*>(static_cast<void*>(at(384 + 64 * token_))); }

  const uint64_t serial_;  // of the connection that carries its jobs
  const std::string id_ = random_token();
  std::map<std::string, Room> inputs_, outputs_;
  std::map<std::string, uint64_t> keys_;  // for the jobs whose inputs have one shape and place
  Descriptor connection_, wake_;
  void* page_ = MAP_FAILED;
  size_t size_ = 4096;
  uint64_t number_ = 0, token_ = 0;
  double poll_ms_ = 0;
  bool is_broken_ = false;
};

}  // namespace schedd::detail
