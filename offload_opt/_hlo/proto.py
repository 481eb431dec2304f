"""XLA's `HloModuleProto`, which jaxlib has no Python class for.

Only the fields that we use are declared. Protobuf carries all others along unchanged.
"""

from typing import Any

from google.protobuf import descriptor_pb2, descriptor_pool, message_factory

MARK = "offload_opt_pass"
"""The frontend attribute on our host work, and on barriers whose buffer may be reused."""
OVERWRITE_MARK = f"{MARK}_overwrite"
"""The one on a loop that only copies new state over old."""
SLICES_MARK = f"{MARK}_slices"
"""On a host call whose results are slices of host arrays."""
OVERLAP_MARK = f"{MARK}_overlap"
"""On a host call, or on a barrier before a copy, that should start early and end late."""
VERSION_MARK = f"{MARK}_version"
"""Only puts the pass's version into a program."""
RARE_SCOPE = "offload_rare"
"""Names a rare `cond` in compiled code, for `audit` and for profiles."""

Message = Any

_SCHEMA: dict[str, dict[str, tuple[int, str]]] = {
    "Module": {
        "name": (1, "string"),
        "computations": (3, "*Computation"),
        "host_program_shape": (4, "Signature"),
        "entry_computation_id": (6, "int64"),
        "schedule": (7, "Schedule"),
        "input_output_alias": (8, "Donations"),
        "stack_frame_index": (17, "Frames"),
    },
    "Frames": {
        "file_names": (1, "*string"),
        "function_names": (2, "*string"),
        "file_locations": (3, "*Location"),
        "stack_frames": (4, "*Frame"),
    },
    "Location": {
        "file_name_id": (1, "int64"),
        "function_name_id": (2, "int64"),
        "line": (3, "int64"),
    },
    "Frame": {"file_location_id": (1, "int64"), "parent_frame_id": (2, "int64")},
    "Schedule": {"orders": (1, "*Order")},
    "Order": {"computation_id": (1, "int64"), "sequence": (2, "Sequence")},
    "Sequence": {"instruction_ids": (1, "*int64")},
    "Donations": {"entries": (1, "*Donation")},
    "Donation": {
        "output_shape_index": (1, "*int64"),
        "parameter_number": (2, "int64"),
        "parameter_shape_index": (3, "*int64"),
        "kind": (4, "int64"),
    },
    "Signature": {"parameters": (1, "*Shape"), "result": (2, "Shape")},
    "Computation": {
        "name": (1, "string"),
        "instructions": (2, "*Instruction"),
        "program_shape": (4, "bytes"),
        "id": (5, "int64"),
        "root_id": (6, "int64"),
        "execution_thread": (8, "string"),
    },
    "Instruction": {
        "name": (1, "string"),
        "opcode": (2, "string"),
        "shape": (3, "Shape"),
        "metadata": (7, "Metadata"),
        "literal": (8, "Literal"),
        "parameter_number": (9, "int64"),
        "fusion_kind": (11, "string"),
        "tuple_index": (13, "int64"),
        "convolution_dimension_numbers": (16, "Convolution"),
        "dynamic_slice_sizes": (20, "*int64"),
        "custom_call_target": (28, "string"),
        "dot_dimension_numbers": (30, "Dot"),
        "id": (35, "int64"),
        "operand_ids": (36, "*int64"),
        "control_predecessor_ids": (37, "*int64"),
        "called_computation_ids": (38, "*int64"),
        "backend_config": (43, "bytes"),
        "frontend_attributes": (68, "Attributes"),
        "output_operand_aliasing": (74, "*Aliasing"),
    },
    "Shape": {
        "element_type": (2, "int64"),
        "dimensions": (3, "*int64"),
        "tuple_shapes": (4, "*Shape"),
        "layout": (5, "Layout"),
    },
    "Layout": {
        "minor_to_major": (1, "*int64"),
        "tiles": (6, "*Tile"),
        "element_size_in_bits": (7, "int64"),
        "memory_space": (8, "int64"),
    },
    "Tile": {"dimensions": (1, "*int64")},
    "Metadata": {
        "op_name": (2, "string"),
        "source_file": (3, "string"),
        "source_line": (4, "int64"),
        "stack_frame_id": (15, "int64"),
    },
    "Literal": {"s32s": (4, "*int64")},
    "Dot": {"lhs_contracting_dimensions": (1, "*int64")},
    "Convolution": {"input_feature_dimension": (8, "int64")},
    "Attributes": {"entries": (1, "*Entry")},
    "Entry": {"key": (1, "string"), "value": (2, "string")},
    "Aliasing": {
        "output_shape_index": (1, "*int64"),
        "operand_index": (2, "int64"),
        "operand_shape_index": (3, "*int64"),
    },
}


def _declared() -> descriptor_pool.DescriptorPool:
    field = descriptor_pb2.FieldDescriptorProto
    scalars = {"int64": field.TYPE_INT64, "string": field.TYPE_STRING, "bytes": field.TYPE_BYTES}
    file = descriptor_pb2.FileDescriptorProto(name="hlo.proto", syntax="proto3")
    for name, fields in _SCHEMA.items():
        message = file.message_type.add(name=name)
        for key, (number, kind) in fields.items():
            element = kind.removeprefix("*")
            message.field.add(
                name=key,
                number=number,
                label=field.LABEL_OPTIONAL if element == kind else field.LABEL_REPEATED,
                type=scalars.get(element, field.TYPE_MESSAGE),
                type_name=None if element in scalars else element,
            )
    pool = descriptor_pool.DescriptorPool()
    pool.Add(file)
    return pool


_POOL = _declared()


def new(kind: str, **fields: object) -> Message:
    return message_factory.GetMessageClass(_POOL.FindMessageTypeByName(kind))(**fields)
