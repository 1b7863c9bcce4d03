"""What the models read, write and say. The text and its transcription are model-written."""

# ruff: noqa: RUF001

#: For language models to read and continue, and to be printed.
PASSAGE = (
    "The ferry left the harbour at six, an hour before the fog lifted. On the upper deck a woman in a yellow coat "
    "counted the buoys and wrote each number in a small notebook. Her brother slept below, among crates of apples "
    "that were bound for the island's only shop. When the engine changed its note, the gulls rose together from the "
    "rail and settled again further aft. Nobody on board knew that the pier had been closed since Tuesday, or that "
    "the keeper of the light had gone to the mainland to have a tooth pulled. They would land on the beach instead, "
    "two at a time, in a rowing boat that smelled of tar. By noon the apples were stacked beside the counter, the "
    "notebook was full, and the fog had come back as thick as before. The captain drank his tea, looked at the "
    "barometer for a long while, and decided that the return trip could wait until the morning."
)

#: What a voice assistant is asked, and short documents that it might search.
SENTENCES = (
    "Lights off.",
    "What time is it?",
    "Is the back door locked?",
    "Set a timer for twelve minutes, please.",
    "Play something quiet in the living room after dinner.",
    "How much electricity did the heat pump use last weekend?",
    "Remind me to take the bins out on Thursday before seven o'clock.",
    "A parcel was left at the side gate at 14:32, and nobody has picked it up.",
    "If the greenhouse gets warmer than thirty degrees, open both vents and send me a message.",
    "The dishwasher has finished, but its filter should be rinsed before you start the next load tonight.",
    "Tomorrow will begin cloudy, with showers spreading from the west by lunchtime and a strong wind along the coast "
    "in the evening.",
    "To reset the thermostat, hold the round button for ten seconds, wait until the display blinks twice, and then "
    "choose your network from the list that appears.",
    "The camera over the driveway saw a grey van stop for about four minutes this afternoon; the driver rang the bell, "
    "waited, wrote a card and pushed it through the letterbox.",
    "Bread dough rises more slowly in a cold kitchen, which gives it a better flavour, so there is no harm in leaving "
    "the bowl in the refrigerator overnight and shaping the loaves while the oven heats up in the morning.",
    "The warranty covers faults in materials and workmanship for two years from the date of purchase, but it does not "
    "cover damage from frost, from lightning, or from any repair that was carried out by someone other than an "
    "approved technician, nor the cost of returning the unit.",
    "Before the first frost, drain the outside taps, bring the lemon tree into the porch, check that the gutters above "
    "the workshop are clear of leaves, and move the sensor in the shed away from the window, where the morning sun "
    "makes it read several degrees too high on most clear days between October and March.",
)

#: Ten sentences as eSpeak would write them for Piper. Their lengths differ.
PHONEMES = (
    "ðə dˈoːɹ ɪz ˈoʊpən.",
    "ɪt ɪz hˈæf pˈæst sˈɛvən.",
    "jʊɹ tˈaɪmɚ hɐz dʒˈʌst fˈɪnɪʃt.",
    "aɪ hæv tˈɜːnd ˈɔf ðə kˈɪtʃən lˈaɪts.",
    "ðɛɹ ɪz sˈʌmwʌn wˈeɪɾɪŋ æt ðə fɹˈʌnt ɡˈeɪt.",
    "ðə wˈɑːʃɪŋ məʃˈiːn wɪl biː dˈʌn ɪn twˈɛnti mˈɪnɪts.",
    "təmˈɑːɹoʊ wɪl biː klˈaʊdi, wɪð sˌʌm ɹˈeɪn ɪn ðɪ ˌæftɚnˈuːn.",
    "aɪ hæv ˈædᵻd mˈɪlk, bɹˈɛd ænd sˈɪks ɡɹˈiːn ˈæpəlz tə jʊɹ ʃˈɑːpɪŋ lˈɪst.",
    "ðə nˈɛkst tɹˈeɪn tə ðə sˈɪɾi lˈiːvz ɪn nˈaɪn mˈɪnɪts, ænd ɪt ɪz ɹˈʌnɪŋ ˌɑːn tˈaɪm.",
    "ðə ɡɹˈiːnhaʊs ɪz ɡˈɛɾɪŋ wˈɔːɹm, sˌoʊ aɪ hæv ˈoʊpənd bˈoʊθ wˈɪndoʊz ænd stˈɑːɹɾᵻd ðə smˈɔːl fˈæn baɪ ðə dˈoːɹ.",
)
