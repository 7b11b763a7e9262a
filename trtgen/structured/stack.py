"""Running Rust code that recurses deeply."""

import threading
from collections.abc import Callable
from concurrent.futures import Future
from typing import TypeVar

T = TypeVar("T")

# llguidance and the validator recurse along references. The longest chain that fits in a schema
# overflows the usual 8 MiB.
STACK_BYTES = 250 * 2**20

_stack_size_lock = threading.Lock()


def start_with_deep_stack(function: Callable[[], T]) -> Future[T]:
    """Call a function in a new thread that has a very large stack.

    The thread is no daemon, because llguidance crashes if it returns while Python is exiting.
    """
    future = Future[T]()

    def run() -> None:
        try:
            future.set_result(function())
        except BaseException as error:  # A panic in Rust is not an Exception.
            future.set_exception(error)

    with _stack_size_lock:
        usual_size = threading.stack_size(STACK_BYTES)
        try:
            threading.Thread(target=run, daemon=False).start()
        finally:
            threading.stack_size(usual_size)
    return future
