#include "radiance/check/workers.hpp"

#include <fmt/format.h>
#include <omp.h>
#include <poll.h>

#include <algorithm>
#include <chrono>
#include <list>
#include <utility>

#include "radiance/check/execute.hpp"
#include "radiance/core/error.hpp"
#include "worker_process.hpp"

namespace radiance {
namespace {

using Clock = std::chrono::steady_clock;

protocol::Reply crash(std::string summary) {
  protocol::Reply reply;
  reply.verdict.add({.kind = "crash", .summary = std::move(summary)});
  return reply;
}

Verdict unwrap(protocol::Reply reply) {
  if (reply.error == protocol::Error::input) throw InputError(reply.message);
  if (reply.error == protocol::Error::no_device) throw NoDevice(reply.message);
  if (reply.error == protocol::Error::escape) throw Escape{reply.message};
  if (reply.error == protocol::Error::other) throw std::runtime_error(reply.message);
  return std::move(reply.verdict);
}

}  // namespace

class Workers::Pool {
 public:
  Pool(Device& device, Serve serve, Isolation isolation)
      : device_(device),
        serve_(std::move(serve)),
        isolation_(std::move(isolation)),
        width_(std::min(isolation_.workers.value_or(cores_), device.most_workers())) {}
  Pool(const Pool&) = delete;
  Pool& operator=(const Pool&) = delete;
  // All are killed before any is waited for, since a GPU context takes a while to go.
  ~Pool() {
    for (const Worker& worker : workers_) worker.process.kill();
  }

  Index width() const { return std::max<Index>(width_, 1); }
  bool has_lost_device() const { return has_lost_device_; }

  Ticket submit(std::string request, double time_scale) {
    queue_.emplace(next_ticket_, Job{std::move(request), time_scale});
    return next_ticket_++;
  }

  Verdict wait(Ticket ticket) {
    while (!replies_.contains(ticket)) {
      if (isolation_.should_stop && isolation_.should_stop()) throw Interrupted();
      if (width_ == 0) return serve_here(queue_.extract(ticket).mapped());
      hand_out(ticket);
      listen();
    }
    // The workers go on while the caller deals with this reply.
    hand_out(ticket);
    Answer answer = std::move(replies_.extract(ticket).mapped());
    latest_ = answer.history;
    return unwrap(std::move(answer.reply));
  }

  std::vector<std::string> earlier_requests() const {
    return {latest_.requests->begin(), latest_.requests->begin() + latest_.count};
  }

  std::optional<Verdict> run_afresh(const std::vector<std::string>& requests, double time_scale) {
    if (width_ == 0) return std::nullopt;
    Pool fresh(device_, serve_, isolation_);
    fresh.width_ = 1;
    std::optional<Verdict> verdict;
    try {
      for (const std::string& request : requests) verdict = fresh.wait(fresh.submit(request, time_scale));
    } catch (const NoDevice&) {
      // The device has no room for one more context.
      return std::nullopt;
    }
    return verdict;
  }

  void cancel(Ticket ticket) {
    queue_.erase(ticket);
    replies_.erase(ticket);
    for (Worker& worker : workers_) worker.is_cancelled |= worker.ticket == ticket;
  }

 private:
  struct Job {
    std::string request;
    double time_scale;
  };

  // The first `count` requests that one process served.
  struct History {
    std::shared_ptr<std::vector<std::string>> requests = std::make_shared<std::vector<std::string>>();
    Index count = 0;
  };

  struct Answer {
    protocol::Reply reply;
    History history;
  };

  struct Worker {
    Worker(Device& device, const Serve& serve) : process(device, serve) {}

    Clock::time_point start = Clock::now();
    WorkerProcess process;
    History history;  ///< Before the request in hand.
    bool is_ready = false;
    std::optional<Ticket> ticket;
    bool is_cancelled = false;
    double time_scale = 1;
  };

  Verdict serve_here(const Job& job) {
    Verdict verdict = serve_(job.request);
    has_lost_device_ = verdict.is_wrong() && !is_usable(device_);
    return verdict;
  }

  void hand_out(Ticket urgent) {
    const Index busy = std::ranges::count_if(workers_, [](const Worker& worker) { return worker.ticket.has_value(); });
    const Index threads =
        cores_ / std::clamp<Index>(busy + std::ssize(queue_), 1, std::clamp<Index>(std::ssize(workers_), 1, cores_));
    for (Worker& worker : workers_) {
      if (!worker.is_ready || worker.ticket || queue_.empty()) continue;
      const auto job = queue_.extract(queue_.contains(urgent) ? urgent : queue_.begin()->first);
      worker.ticket = job.key();
      worker.is_cancelled = false;
      worker.time_scale = job.mapped().time_scale;
      worker.history.count = std::ssize(*worker.history.requests);
      worker.history.requests->push_back(job.mapped().request);
      protocol::send(worker.process.socket(), protocol::Request{job.mapped().request, threads});
    }
    // GPU contexts are slow to open and hold each other up, so each further worker waits until the others have worked
    // for twice as long as the first took to open. A short run then has one, and a long one soon has all.
    const auto now = Clock::now();
    worked_ += busy * (now - std::exchange(last_look_, now));
    const Index earned = opening_ ? 1 + worked_ / (2 * *opening_) : 1;
    const Index ready = std::ranges::count(workers_, true, &Worker::is_ready);
    // A device may know its room only once a worker has opened it.
    const Index wanted = std::min({width_, device_.most_workers(), ready + std::ssize(queue_), earned});
    while (std::ssize(workers_) < wanted) workers_.emplace_back(device_, serve_);
  }

  void listen() {
    std::vector<pollfd> sockets;
    for (const Worker& worker : workers_) sockets.push_back({worker.process.socket(), POLLIN, 0});
    poll(sockets.data(), sockets.size(), 20);
    auto socket = sockets.begin();
    for (auto worker = workers_.begin(); worker != workers_.end(); ++socket) {
      const auto current = worker++;
      if (!(socket->revents != 0 ? hear(*current) : is_in_time(*current))) dismiss(current);
    }
  }

  // A GPU context takes a while to go, so a process is waited for only once others have followed it.
  void dismiss(std::list<Worker>::iterator worker) {
    worker->process.kill();
    leaving_.splice(leaving_.end(), workers_, worker);
    if (std::ssize(leaving_) >= width()) leaving_.pop_front();
  }

  // Returns whether the worker goes on.
  bool hear(Worker& worker) {
    protocol::Reply reply;
    if (!protocol::receive(worker.process.socket(), reply)) {
      const std::string cause = worker.process.cause_of_death();
      reply = worker.is_ready ? crash(cause) : protocol::Reply{{}, protocol::Error::no_device, cause};
      reply.is_last = true;
    }
    if (!worker.is_ready && reply.error != protocol::Error::none) {
      // The device may have no room for one more context.
      width_ = std::ssize(workers_) - 1;
      if (width_ == 0) throw NoDevice("a worker process cannot start: " + reply.message);
      return false;
    }
    if (reply.is_last && reply.verdict.is_wrong()) reply.verdict.marks.emplace_back(mark::died);
    const bool stays = !reply.is_last && !(worker.is_ready && isolation_.is_single_use);
    if (!opening_) opening_ = Clock::now() - worker.start;
    worker.is_ready = true;
    finish(worker, std::move(reply));
    return stays;
  }

  bool is_in_time(Worker& worker) {
    const TimeLimit usual = device_.time_limit();
    const double seconds = worker.process.kernel_seconds();
    const double limit = worker.time_scale * (isolation_.timeout.value_or(usual.seconds) +
                                              worker.process.kernel_work() * usual.seconds_per_element);
    if (seconds <= limit) return true;
    protocol::Reply reply = crash(
        fmt::format("the kernel hangs: it was stopped after {:.2g} s. If it is only slow, raise the timeout", limit));
    reply.verdict.marks.emplace_back(mark::hang);
    finish(worker, std::move(reply));
    return false;
  }

  void finish(Worker& worker, protocol::Reply reply) {
    const bool has_died = is_hang(reply.verdict) || contains(reply.verdict.marks, mark::died);
    if (worker.ticket && !worker.is_cancelled)
      replies_.emplace(*worker.ticket, Answer{std::move(reply), worker.history});
    worker.ticket.reset();
    if (has_died && isolation_.on_death) isolation_.on_death();
  }

  Device& device_;
  Serve serve_;
  Isolation isolation_;
  Index cores_ = omp_get_max_threads();
  Index width_;
  bool has_lost_device_ = false;
  Ticket next_ticket_ = 0;
  std::map<Ticket, Job> queue_;
  std::map<Ticket, Answer> replies_;
  History latest_;
  std::list<Worker> workers_;
  std::list<Worker> leaving_;
  std::optional<Clock::duration> opening_;
  Clock::duration worked_{};
  Clock::time_point last_look_;
};

Workers::Workers(Device& device, Serve serve, Isolation isolation)
    : pool_(std::make_unique<Pool>(device, std::move(serve), std::move(isolation))) {}
Workers::~Workers() = default;

Index Workers::width() const { return pool_->width(); }
bool Workers::has_lost_device() const { return pool_->has_lost_device(); }
Workers::Ticket Workers::submit(std::string request, double time_scale) {
  return pool_->submit(std::move(request), time_scale);
}
Verdict Workers::wait(Ticket ticket) { return pool_->wait(ticket); }
void Workers::cancel(Ticket ticket) { pool_->cancel(ticket); }
std::vector<std::string> Workers::earlier_requests() const { return pool_->earlier_requests(); }
std::optional<Verdict> Workers::run_afresh(const std::vector<std::string>& requests, double time_scale) {
  return pool_->run_afresh(requests, time_scale);
}

Verdict isolate(Device& device, const std::function<Verdict()>& task, const Isolation& isolation) {
  return Workers(device, [&](const std::string&) { return task(); }, isolation).run("");
}

bool is_hang(const Verdict& verdict) { return contains(verdict.marks, mark::hang); }

}  // namespace radiance
