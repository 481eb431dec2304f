"""From a user's file to rows of tokens. A token that is read and not learned is stored as `~token`.

    locating -> files (tables)                           names, to JSON objects
    records (preferences, messages, controls, nulls)     those, to conversations and documents
    chat (outline, layout, template)                     those, to texts with spans to learn
    encoding (tokenizing) -> examples -> dataset         those, to tokens and rows

Whatever these leave out or change goes into `Notes`, which every run prints.
"""
