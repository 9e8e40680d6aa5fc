"""Rewriting of lower layers' messages for the window, which names buttons and never commands or their options."""

import re

COMMAND_PATTERN = re.compile(
    r"(?<![^\s(`])--[a-z][a-z0-9-]+|(?<![\w/\\.-])rankmix (?:"
    r"init|target|withdraw|run|embed|train|ensemble|predict|compare|study|pretrain|import|export|report|review"
    r"|status|jobs|storage|slurm|relink|tissue|qc)\b"
)
SENTENCE_BOUNDARY_PATTERN = re.compile(r"(?<=[.?!]) (?=[A-Z]|rankmix |--)")
PARENTHESIS_PATTERN = re.compile(r" \([^()]*\)")
WINDOW_HINTS = {
    r"requires submitit": "The cluster needs submitit.",
    r"--mpp": "Enter it with Pixel size, in the Slides tab.",
    r"--id-column": "Choose the table's Slide or Patient column.",
    r"^If patients have several": "If patients have several, add a table that names them, or results will be too good.",
    r"--patient-column": "Choose the table's Patient column.",
    r"--split-column 0": "Write train, validation or test, or set the table's Split column to none.",
    r"--split-column": "Choose the table's Split column.",
    r"hf download": "Connect to the network, then press Embed and train.",
    r"rankmix target --map": "Correct them in the table, or merge them with Classes, above the slide list.",
    r"--map None=": "If it means missing, clear its class with Classes, above the slide list.",
    r"^Choose one with rankmix target": "Choose one as the Target, above the slide list.",
    r"--label-column": "Choose the table's Diagnosis column.",
    r"--labels": "Choose a table or a slide folder.",
    r"--map NAME": "Choose a class for each name.",
    r"rankmix target|--negative|--map|--tile-class|--column": "Use Classes, above the slide list.",
    r"--target": "Choose another target.",
    r"--slurm": "Untick On the Slurm cluster, in the Runs tab.",
    r"--memory-mb": "Close other programs, then press Resume in the Runs tab.",
    r"rankmix relink": "Reconnect the drive, or use Find moved slides, in the Slides tab.",
    r"rankmix tissue": "If it has some, change Tissue on this slide, in the Slides tab.",
    r"rankmix withdraw": "Use Withdraw, in the Slides tab.",
    r"rankmix qc": "Start Check tissue quality, in the Runs tab.",
    r"make one with rankmix init": "Check the path, or press New project.",
    r"[Ll]abel.*rankmix init": "Label more slides, or use Add a table, in the Slides tab.",
    r"rankmix init|--slides": "Use Add a table, in the Slides tab, which also takes a slide folder.",
    r"rankmix (embed|run)": "Press Embed and train.",
    r"rankmix (train|ensemble)": "Press Retrain.",
    r"rankmix (status|jobs)": "See the Slides and Runs tabs.",
}
"""The replacement of a sentence with a command or option, by the first pattern that it matches."""


def replace_command_hints(message: str) -> str:
    """Return `message` with each sentence that names a command or option replaced by its `WINDOW_HINTS` entry.

    Such a sentence without an entry is removed, and so is such a parenthesis. All other text is unchanged.
    """
    text = "\n".join(map(_rewrite_line, message.split("\n")))
    return text or ("This cannot be done in the window." if message else "")


def _rewrite_line(line: str) -> str:
    line = line.replace("that --patient-pattern does not match", "whose names hold no patient")
    if not COMMAND_PATTERN.search(line):
        return line
    line = PARENTHESIS_PATTERN.sub(lambda match: "" if COMMAND_PATTERN.search(match[0]) else match[0], line)
    sentences = dict.fromkeys(map(_rewrite_sentence, SENTENCE_BOUNDARY_PATTERN.split(line)))
    return " ".join(filter(None, sentences))


def _rewrite_sentence(sentence: str) -> str:
    if not COMMAND_PATTERN.search(sentence):
        return sentence
    return next((hint for pattern, hint in WINDOW_HINTS.items() if re.search(pattern, sentence)), "")
