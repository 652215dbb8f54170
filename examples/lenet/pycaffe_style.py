"""Trains a solver file as pycaffe scripts do: one forked process per device, joined by a uid."""

import argparse
import multiprocessing
import sys

import fastdp.caffe as caffe


def worker(rank, options, uid):
    if options.gpus:
        caffe.set_mode_gpu()
        caffe.set_device(options.gpus[rank])
    else:
        caffe.set_mode_cpu()
    caffe.set_solver_count(options.ranks)
    caffe.set_solver_rank(rank)
    caffe.set_multiprocess(True)

    solver = caffe.get_solver(options.solver)
    if options.snapshot:
        solver.restore(options.snapshot)
    link = caffe.NCCL(solver, uid)
    link.bcast()
    solver.add_callback(link)

    clock = caffe.Timer()
    clock.start()
    solver.step(solver.param.max_iter - solver.iter)
    if rank == 0:
        caffe.log(f"Trained for {clock.ms / 1000:.1f} s")
        solver.snapshot()


def main():
    parser = argparse.ArgumentParser(description=__doc__)
    parser.add_argument("solver")
    parser.add_argument("--snapshot", help="go on from this snapshot")
    parser.add_argument("--gpus", type=int, nargs="+", help="by default, CPUs")
    parser.add_argument("--ranks", type=int, default=2, help="the number of CPU processes")
    options = parser.parse_args()
    options.ranks = len(options.gpus) if options.gpus else options.ranks

    uid = caffe.NCCL.new_uid()
    fork = multiprocessing.get_context("fork")
    workers = [
        fork.Process(target=worker, args=(rank, options, uid), daemon=True)
        for rank in range(options.ranks)
    ]
    for process in workers:
        process.start()
    for process in workers:
        process.join()
    sys.exit(any(process.exitcode for process in workers))


if __name__ == "__main__":
    main()
