"""Code that LLVM loads keeps to the conventions of the operating system."""

import ctypes
from concurrent.futures import ThreadPoolExecutor

from tests.planning import HOST
from tilert.jit import llvm

LARGE_FRAME = """
define i64 @large_frame(i64 %place) #0 {
  %frame = alloca [200000 x i8], align 64
  call void @llvm.memset.p0.i64(ptr %frame, i8 7, i64 %place, i1 true)
  %cell = load volatile i8, ptr %frame
  %wide = zext i8 %cell to i64
  ret i64 %wide
}
"""


def test_a_frame_of_many_pages_can_be_used_on_a_fresh_stack():
    """Windows grows a stack a page at a time, so such a function must find and call `__chkstk`."""
    address = llvm.load_object(llvm.compile_ir(LARGE_FRAME, HOST), "large_frame")
    function = ctypes.CFUNCTYPE(ctypes.c_int64, ctypes.c_int64)(address)
    with ThreadPoolExecutor(1) as thread:
        assert thread.submit(function, 100).result() == 7
