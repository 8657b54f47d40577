"""ANeuralNetworksMemory: a pool if it comes from a file descriptor, and a daemon's buffer if from a description."""

import mmap
from typing import NamedTuple

from nnservice.client import Buffer, Pool, Region
from nnservice.errors import Error, InvalidArgument
from nnservice.model import Operand, OperandType
from nnservice.ndk import operands
from nnservice.ndk.compilation import Compilation
from nnservice.ndk.devices import client
from nnservice.ndk.exports import Pointer, export, export_free, items
from nnservice.ndk.handles import Finishable, Object
from nnservice.numerics.elements import view

_ROLE = "(MemoryDesc* desc, const Compilation* compilation, uint32_t index, float frequency)"


class Role(NamedTuple):
    compilation: Compilation
    side: str
    position: int


class MemoryDesc(Finishable):
    def __init__(self) -> None:
        super().__init__()
        self.roles: list[Role] = []
        self.operand = Operand(OperandType.TENSOR_FLOAT32)
        """What the roles and dimensions so far have in common. Its type means nothing before the first role."""

    @staticmethod
    @export("MemoryDesc_create(MemoryDesc** desc)")
    def create() -> "MemoryDesc":
        """Make an empty description of memory that the daemon will hold."""
        return MemoryDesc()

    @export_free("MemoryDesc")
    def free(self) -> None:
        """Free a description. Memory made from it keeps working."""
        super().free()

    @export(f"MemoryDesc_addInputRole{_ROLE}")
    def add_input_role(self, compilation: Compilation, index: int, frequency: float) -> None:
        """Allow the memory to be this input of a finished compilation. `frequency` is above 0 and at most 1."""
        self._add_role(Role(compilation, "input", index), frequency)

    @export(f"MemoryDesc_addOutputRole{_ROLE}")
    def add_output_role(self, compilation: Compilation, index: int, frequency: float) -> None:
        """Allow the memory to be this output of a finished compilation. `frequency` is above 0 and at most 1."""
        self._add_role(Role(compilation, "output", index), frequency)

    @export("MemoryDesc_setDimensions(MemoryDesc* desc, uint32_t rank, const uint32_t* dimensions[rank])")
    def set_dimensions(self, rank: int, dimensions: Pointer) -> None:
        """Give the dimensions that the roles leave unknown."""
        self.require_unsealed()
        self.operand = operands.narrowed(self.operand, items(dimensions, rank) if rank else ())

    @export("MemoryDesc_finish(MemoryDesc* desc)")
    def finish(self) -> None:
        """End a description, which needs at least one role."""
        self.require_unsealed()
        if not self.roles:
            raise InvalidArgument("the description has no role")
        self.sealed = self.finished = True

    def _add_role(self, role: Role, frequency: float) -> None:
        self.require_unsealed()
        if not role.compilation.finished:
            raise InvalidArgument("the compilation is not finished")
        if role in self.roles:
            raise InvalidArgument(f"{role.side} {role.position} of this compilation is already a role")
        if not 0 < frequency <= 1:
            raise InvalidArgument(f"the frequency is {frequency}, but must be above 0 and at most 1")
        operand = role.compilation.operand(role.side, role.position)
        if self.roles:
            operands.require_same_type(self.operand, operand)
        self.operand = operands.narrowed(operand, self.operand.dims)
        self.roles.append(role)
        self.use(role.compilation)


class Memory(Object):
    def __init__(self, storage: Pool | Buffer, description: MemoryDesc | None = None, protection: int = 0) -> None:
        super().__init__()
        self._storage, self._protection = storage, protection
        self._operand = description.operand if description else None
        # By address, so that the memory does not keep a freed compilation's model in the daemon.
        self._roles = {(role[0].address, *role[1:]) for role in description.roles} if description else set()
        self.written = description is None
        """False for a buffer that was never written, or whose last write failed."""

    @staticmethod
    @export("Memory_createFromFd(size_t size, int protect, int fd, size_t offset, Memory** memory)")
    def create_from_fd(size: int, protection: int, fd: int, offset: int) -> "Memory":
        """Share a range of a file with the daemon's workers, without a copy. `fd` may then be closed."""
        if protection & ~(mmap.PROT_READ | mmap.PROT_WRITE):
            raise InvalidArgument(f"the protection is {protection}, but may hold only PROT_READ and PROT_WRITE")
        pool = client().map_pool(fd, size, offset, writable=bool(protection & mmap.PROT_WRITE))
        return Memory(pool, protection=protection)

    @staticmethod
    @export("Memory_createFromDesc(const MemoryDesc* desc, Memory** memory)")
    def create_from_description(description: MemoryDesc) -> "Memory":
        """Have the daemon allocate memory, which executions take with offset and length 0. Its shape must be known."""
        description.require_finished()
        if (shape := description.operand.fixed_shape) is None:
            raise Error(f"the memory would be {description.operand}; give its dimensions with setDimensions")
        inputs, outputs = (
            [
                (each.prepared, each.names[side][position])
                for each, side, position in description.roles
                if side == wanted
            ]
            for wanted in ("input", "output")
        )
        return Memory(client().allocate(inputs=inputs, outputs=outputs, shape=shape), description)

    @staticmethod
    @export("Memory_createFromAHardwareBuffer(const AHardwareBuffer* ahwb, Memory** memory)")
    def create_from_hardware_buffer(_: Pointer) -> "Memory":
        """Always OP_FAILED, since only Android has hardware buffers."""
        raise Error("only Android has hardware buffers; use ANeuralNetworksMemory_createFromFd")

    @export_free("Memory")
    def free(self) -> None:
        """Free memory. It is released once the models and executions that use it are freed too."""
        super().free()

    def close(self) -> None:
        self._storage.close()

    @export("Memory_copy(const Memory* src, const Memory* dst)")
    def copy_to(self, other: "Memory") -> None:
        """Copy all of one memory into another of the same size."""
        if other is self:
            return
        other.set_written(False)
        if not self.written:
            raise InvalidArgument("the source has not been written")
        if self._size != other._size:
            raise InvalidArgument(f"the source has {self._size} bytes, but the destination has {other._size}")
        if self._operand and other._operand:
            operands.require_same_type(self._operand, other._operand)
            operands.narrowed(other._operand, self._operand.dims)
        source = self._storage
        data = source.read().tobytes() if isinstance(source, Buffer) else self.region(0, self._size).memory
        if isinstance(target := other._storage, Buffer):
            target.write(view(data, target.type, target.shape))
        else:
            other.region(0, other._size, writing=True).memory[:] = data
        other.set_written(True)

    def set_written(self, written: bool) -> None:
        self.written = written or self._operand is None

    def region(self, offset: int, length: int, writing: bool = False) -> Region:
        if not isinstance(self._storage, Pool):
            raise InvalidArgument("memory from a description can only be an input or output of an execution")
        if not self._protection & (mmap.PROT_WRITE if writing else mmap.PROT_READ | mmap.PROT_WRITE):
            raise InvalidArgument(f"the memory was created without {'PROT_WRITE' if writing else 'PROT_READ'}")
        if not length:
            raise InvalidArgument("the length is 0, which only memory from a description allows")
        return self._storage.region(offset, length)

    def place(self, role: Role, operand: Operand, offset: int, length: int) -> tuple[Region | Buffer, Operand]:
        """Where an execution's argument lies, and the operand with what this memory adds to its dimensions."""
        if not isinstance(self._storage, Buffer):
            return self.region(offset, length, writing=role.side == "output"), operand
        if (role.compilation.address, role.side, role.position) not in self._roles:
            raise InvalidArgument(f"{role.side} {role.position} of this compilation is not among the memory's roles")
        if offset or length:
            raise InvalidArgument("for memory from a description, the offset and the length must be 0")
        return self._storage, operands.narrowed(operand, self._storage.shape)

    @property
    def _size(self) -> int:
        storage = self._storage
        return storage.size if isinstance(storage, Pool) else storage.type.nbytes(storage.shape)
