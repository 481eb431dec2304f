"""Finds the line of the user's code behind an instruction, and keeps it through our pass."""

import functools
from collections.abc import Iterator

from offload_opt import _lines
from offload_opt._hlo.proto import Message


def line_of(module: Message, instruction: Message) -> str | None:
    """As `file:line`. None for an instruction that only libraries or XLA made."""
    metadata = instruction.metadata
    if metadata.source_file:
        return f"{metadata.source_file}:{metadata.source_line}"
    line = _users_line(module, metadata.stack_frame_id)
    return line and f"{line.file}:{line.number}"


def spell_out(module: Message) -> None:
    """Replaces each instruction's number in the table of stack frames with the user's line.

    When XLA takes a module back from a pass, those numbers no longer match its table, and name
    other lines. It also compiles host code without the table, and logs each frame that it misses.
    This can go when `test_lines_survive_the_pass` passes without it.
    """
    users_line = functools.cache(functools.partial(_users_line, module))
    for computation in module.computations:
        for instruction in computation.instructions:
            metadata = instruction.metadata
            if metadata.stack_frame_id:
                if line := users_line(metadata.stack_frame_id):
                    metadata.source_file, metadata.source_line = line.file, line.number
                metadata.ClearField("stack_frame_id")


def _users_line(module: Message, frame: int) -> _lines.Line | None:
    return _lines.first_of_users(_frames(module.stack_frame_index, frame))


def _frames(table: Message, number: int) -> Iterator[_lines.Line]:
    """Innermost first. XLA counts everything in the table from 1."""
    while 0 < number <= len(table.stack_frames):
        frame = table.stack_frames[number - 1]
        place = table.file_locations[frame.file_location_id - 1]
        file = table.file_names[place.file_name_id - 1]
        yield _lines.Line(file, place.line, table.function_names[place.function_name_id - 1])
        number = frame.parent_frame_id
