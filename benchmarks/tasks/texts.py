"""What is embedded, spoken and asked. It is model-written."""

from sizes.sentences import PASSAGE, SENTENCES

_PASSAGE = [f"{sentence.rstrip('.')}." for sentence in PASSAGE.split(". ")]

#: A voice takes about five seconds for each.
UTTERANCES = (
    "Remind me to take the bins out on Thursday before seven in the morning, please.",
    "If the greenhouse gets too warm, open both windows and send me a message.",
    "The dishwasher has finished, but the filter should be cleaned before tonight.",
    "Tomorrow will begin cloudy, with showers spreading from the west by noon.",
)

#: These are an assistant's answers, of two to four sentences.
REPLIES = (
    "Done. The kitchen lights are off, and the back door is locked.",
    "It is half past seven. Your train leaves in nine minutes, and it is running on time.",
    "I have added milk, bread and six green apples to your list. Is there anything else?",
    " ".join(_PASSAGE[:3]),
)

QUESTIONS = (
    "Explain how a heat pump works, step by step.",
    "Write a story about a lighthouse keeper and her dog.",
    f"{PASSAGE}\n\nContinue this story.",
)

#: There are 32, of 5 to 68 tokens.
TO_EMBED = (*SENTENCES, *_PASSAGE, *UTTERANCES, *REPLIES[:2], *QUESTIONS[:2])
