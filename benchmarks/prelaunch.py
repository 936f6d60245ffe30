"""What launching a job's graph before the job comes would gain over a worker that polls for it.

There is no daemon here. A client with no CUDA rings a word in shared memory, and polls another.
"""

import argparse
import mmap
import os
import socket
import time

import numpy as np

WAYS = ("bare", "prelaunched", "polled", "woken")
BELL, DONE, READY = 0, 16, 32  # each on a cache line of its own
PERIOD_S, ROUNDS = 0.005, 4


def wait_until(moment):
    while time.perf_counter() < moment:
        pass


def wait_for(words, word, number, most_s=60):
    give_up = time.perf_counter() + most_s
    while words[word] != number:
        if time.perf_counter() > give_up:
            raise TimeoutError


def schedule(jobs):
    ways = [way for _ in range(ROUNDS) for way in WAYS for _ in range(jobs // ROUNDS)]
    return enumerate(ways, 1)


def report(latencies):
    for way, each in latencies.items():
        p50, p99 = np.percentile(each, [50, 99]) * 1e3
        print(f"{way:12} p50 {p50:.3f} ms, p99 {p99:.3f} ms", flush=True)


def client(words, wake, jobs):
    latencies = {way: [] for way in WAYS[1:]}
    for number, way in schedule(jobs):
        if way != "bare":
            wait_for(words, READY, number)
            wait_until(time.perf_counter() + PERIOD_S)
            start = time.perf_counter()
            words[BELL] = number
            if way == "woken":
                wake.send(b"!")
            wait_for(words, DONE, number)
            latencies[way].append(time.perf_counter() - start)
    report(latencies)


def worker(words, wake, jobs):
    import torch

    from schedd.system.cuda_driver import call, cu
    from schedd.trials.models import resnet50
    from schedd.worker.cuda.context import pin

    model, stream = resnet50(half=True).cuda().eval(), torch.cuda.Stream()
    frame = torch.zeros(1, 224, 224, 3, dtype=torch.uint8).pin_memory()
    on_device, graph = frame.cuda(), torch.cuda.CUDAGraph()
    with torch.inference_mode(), torch.cuda.stream(stream):
        answer = model(on_device)["logits"].cpu().pin_memory()
        with torch.cuda.graph(graph, stream=stream):
            answer.copy_(model(on_device)["logits"], non_blocking=True)
    page = pin(np.frombuffer(words, np.uint8).ctypes.data, mmap.PAGESIZE)
    raw, executable = cu.CUstream(stream.cuda_stream), cu.CUgraphExec(graph.raw_cuda_graph_exec())
    upload = on_device.data_ptr(), frame.data_ptr(), frame.nbytes, raw

    def launch():
        cu.cuMemcpyHtoDAsync(*upload)
        call(cu.cuGraphLaunch, executable, raw)

    bare = []
    for number, way in schedule(jobs):
        if way == "prelaunched":
            call(cu.cuStreamWaitValue32, raw, page + 4 * BELL, number, 0)
            try:
                launch()
                call(cu.cuStreamWriteValue32, raw, page + 4 * DONE, number, 0)
                words[READY] = number
                wait_for(words, DONE, number, 2)
            finally:
                words[BELL] = number
            call(cu.cuStreamSynchronize, raw)
            continue
        words[READY] = number
        if way == "bare":
            wait_until(time.perf_counter() + PERIOD_S)
        elif way == "polled":
            wait_for(words, BELL, number, 2)
        else:
            wake.recv(1)
        start = time.perf_counter()
        launch()
        call(cu.cuStreamSynchronize, raw)
        words[DONE] = number
        if way == "bare":
            bare.append(time.perf_counter() - start)
    report({"bare": bare})


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("--jobs", type=int, default=300, help="for each way")
    jobs = parser.parse_args().jobs
    words, ends = memoryview(mmap.mmap(-1, mmap.PAGESIZE)).cast("I"), socket.socketpair()
    is_worker = bool(os.fork())
    ends[not is_worker].close()
    (worker if is_worker else client)(words, ends[is_worker], jobs)
    if is_worker:
        os.wait()


if __name__ == "__main__":
    main()
