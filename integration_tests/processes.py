"""Child processes that always end."""

import contextlib
import multiprocessing
import os
import pathlib
import runpy
import socket
import subprocess
import sys
import tempfile
import time

ROOT = pathlib.Path(__file__).parent.parent


def run_together(commands, timeout=900, cwd=ROOT):
    """Runs `python *arguments` for each `(arguments, environment)` at once."""
    with contextlib.ExitStack() as stack:
        children = []
        for arguments, environment in commands:
            log = stack.enter_context(tempfile.TemporaryFile("w+"))
            child = subprocess.Popen(
                [sys.executable, *map(str, arguments)],
                cwd=cwd,
                stdout=log,
                stderr=subprocess.STDOUT,
                env=os.environ
                | {"PYTHONPATH": os.pathsep.join(map(str, sys.path))}
                | environment,
            )
            stack.callback(child.wait)
            stack.callback(child.kill)
            children.append((child.poll, log))
        return _outputs(children, timeout)


def run_forked(commands, timeout=900):
    """As `run_together` for `-m`, in forks of a process that has Keras.

    That saves each child its imports. But the children then share their hash
    seed, and only `JAX_NUM_CPU_DEVICES` still acts on an imported framework.
    """
    context, commands = multiprocessing.get_context("forkserver"), [*commands]
    context.set_forkserver_preload([__name__, "keras"])
    end = context.Barrier(len(commands))
    with contextlib.ExitStack() as stack:
        children = []
        for (flag, *arguments), environment in commands:
            assert flag == "-m"
            log = stack.enter_context(tempfile.NamedTemporaryFile("w+"))
            child = context.Process(
                target=_run_module,
                args=([*map(str, arguments)], environment, log.name, end),
            )
            child.start()
            stack.callback(child.join)
            stack.callback(child.kill)
            children.append((lambda child=child: child.exitcode, log))
        return _outputs(children, timeout)


def _run_module(arguments, environment, log, end):
    with open(log, "w") as file:
        for stream in (1, 2):
            os.dup2(file.fileno(), stream)
    os.environ.update(environment)
    if count := environment.get("JAX_NUM_CPU_DEVICES"):
        import jax

        jax.config.update("jax_num_cpu_devices", int(count))
    sys.argv = arguments
    runpy.run_module(arguments[0], run_name="__main__")
    end.wait()  # A fork ends at once, while others may still be receiving.


def _outputs(children, timeout):
    """Waits for each `(poll, log)` to end, or for the first that fails."""
    deadline = time.monotonic() + timeout
    while time.monotonic() < deadline:
        codes = [poll() for poll, _ in children]
        if None not in codes or any(codes):
            break
        time.sleep(0.1)
    outputs = [log.seek(0) or log.read() for _, log in children]
    assert codes == [0] * len(codes), "\n".join(x[-4000:] for x in outputs)
    return outputs


def run(*arguments, cwd=ROOT, **environment):
    return run_together([(arguments, environment)], cwd=cwd)[0]


def free_ports(count):
    with contextlib.ExitStack() as stack:
        sockets = [
            stack.enter_context(socket.create_server(("127.0.0.1", 0)))
            for _ in range(count)
        ]
        return [s.getsockname()[1] for s in sockets]
