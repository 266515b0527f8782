"""What a measurement is. Standard library only, since peers run in their own environments."""

import json
import resource
import sys
import time


def measure(run, least_seconds, tries=5):
    """Rates of `run(n)`, which returns the work it did, with n raised until it takes long enough.

    A run under three seconds is tried several times and the best counts, for us and for peers.
    """

    def timed(size):
        wall, cpu = time.perf_counter(), time.process_time()
        work = run(size)
        return work, time.perf_counter() - wall, time.process_time() - cpu

    size = 1
    while (sample := timed(size))[1] < least_seconds:
        size = int(size * min(20, max(1.5, 1.2 * least_seconds / sample[1]))) + 1
    samples = [sample] + [timed(size) for _ in range(tries - 1 if sample[1] < 3 else 0)]
    work, wall, cpu = min(samples, key=lambda sample: sample[1])
    return {"rate": work / wall, "cores_busy": cpu / wall}


def serve(measurements):
    """Run the measurement that the command line names, and print its result as JSON."""
    name, arguments = sys.argv[1], json.loads(sys.argv[2])
    try:
        result = measurements[name](**arguments)
    except ModuleNotFoundError as error:
        result = {"missing": error.name}
    peak = resource.getrusage(resource.RUSAGE_SELF).ru_maxrss
    print(json.dumps(result | {"peak_mb": peak / (2**20 if sys.platform == "darwin" else 2**10)}))
