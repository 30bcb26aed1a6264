"""One process for the tests' uses of transformers, because importing SGLang patches it."""

import contextlib
import functools
import io
import multiprocessing
import os
import subprocess
import sys
from concurrent.futures import ProcessPoolExecutor

import torch

from mk_frontend.supervisor.die_with_parent import die_with
from support.forks import run_as_main


def without_sglang(function, *arguments):
    """Returns what `function`, which must be importable, returns there."""
    result, holds_gpu = _process().submit(_call, function, *arguments).result()
    if holds_gpu:  # Later tests need all of its memory.
        _process().shutdown()
        _process.cache_clear()
    return result


def run_without_sglang(module, *arguments):
    """As `servers.run`, for a command that imports transformers."""
    return without_sglang(_run, module, *arguments)


def _run(module, *arguments):
    stdout, stderr, status = io.StringIO(), io.StringIO(), 0
    with contextlib.redirect_stdout(stdout), contextlib.redirect_stderr(stderr):
        try:
            run_as_main(module, *arguments)
        except SystemExit as ending:
            status = ending.code
    return subprocess.CompletedProcess(module, status, stdout.getvalue(), stderr.getvalue())


@functools.cache
def _process():
    return ProcessPoolExecutor(1, multiprocessing.get_context("spawn"), die_with, [os.getpid()])


@torch.no_grad()
def _call(function, *arguments):
    result = function(*arguments)
    assert "sglang" not in sys.modules
    return result, torch.cuda.is_initialized()
