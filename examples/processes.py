"""Running one program as several JAX processes, on this machine or on several."""

import signal
import socket
import subprocess
import sys
import time

import jax


def add_arguments(parser):
    group = parser.add_argument_group("processes")
    group.add_argument("--processes", type=int, default=2, help="how many take part")
    group.add_argument("--devices", type=int, default=1, help="CPU devices in each")
    group.add_argument("--coordinator", help="HOST:PORT of process 0; without it, all start here")
    group.add_argument("--process-id", type=int, help="this one's number, with --coordinator")
    group.add_argument("--patience", type=int, default=30, help="seconds to wait for a lost peer")


def join(options):
    """Connect to the other processes. Call this before anything else in JAX."""
    if options.process_id is None:
        raise SystemExit("--coordinator needs --process-id, from 0 to one less than --processes.")
    jax.config.update("jax_num_cpu_devices", options.devices)
    jax.distributed.initialize(
        options.coordinator,
        num_processes=options.processes,
        process_id=options.process_id,
        # By default the coordinator would listen on every interface.
        coordinator_bind_address=options.coordinator,
        cluster_detection_method="deactivate",
        heartbeat_timeout_seconds=options.patience,
        shutdown_timeout_seconds=options.patience,
    )


def start(module, arguments, count, **settings):
    """Start `python -m module` so many times, connected over loopback."""
    with socket.socket() as probe:
        probe.bind(("127.0.0.1", 0))
        address = f"127.0.0.1:{probe.getsockname()[1]}"
    command = [sys.executable, "-m", module, *arguments, "--coordinator", address]
    return [subprocess.Popen([*command, "--process-id", str(i)], **settings) for i in range(count)]


def run(module, arguments, count):
    """`start` them and wait. If one fails, end the others and exit with an error."""
    # JAX takes SIGTERM for a notice of preemption and runs on, so the workers would outlive this.
    signal.signal(signal.SIGTERM, lambda number, _: sys.exit(128 + number))
    workers = start(module, arguments, count)
    try:
        while None in (codes := [worker.poll() for worker in workers]) and not any(codes):
            time.sleep(0.1)
    finally:
        for worker in workers:
            worker.kill()
            worker.wait()
    for number, code in enumerate(codes):
        if code:
            raise SystemExit(f"Process {number} ended with status {code}.")
