"""Git LFS pointers: what a clone made without Git LFS has in place of each large file."""

POINTER = "is a Git LFS pointer, not the file that it stands for: fetch that with `git lfs pull`"


def is_pointer(head: bytes) -> bool:
    """Whether a file that starts with these bytes (64 are enough) is one."""
    return head.startswith(b"version https://git-lfs.github.com/spec/")
