"""Turns a user's files into tokenized examples and prompts, in four stages.

1. `readers` streams rows out of a source. Each file format is an entry of `readers.sources.READERS`.
2. `row_formats` works out from a row's columns what it holds: a chat, a prompt and its completion, token ids, ...
3. `encoder` tokenizes that and marks the trained tokens. The model's `processor` gives it the
   `tokenizer`, and a renderer from `chat` for conversations. `row_checks` warns of content that is left out.
4. `dataset` stores the result on disk, to be read by row number. `preview` prints it. In a job of several ranks,
   `node_sharing` has one rank of each node do all of this.
"""
