"""Small datasets, with the column names and answer spellings that real ones have."""

import json

from benchmarks.reward_corpus.case import Chat, Row


def _chat(system: str, user: str) -> Chat:
    return [{"role": "system", "content": system}, {"role": "user", "content": user}]


def _verl(source: str, prompt: str, truth: object, index: int) -> Row:
    return {
        "data_source": source,
        "prompt": [{"role": "user", "content": prompt}],
        "reward_model": {"style": "rule", "ground_truth": truth},
        "extra_info": {"split": "train", "index": index},
    }


_PROBLEMS = [
    ("A baker fills 6 trays with 12 rolls each. How many rolls is that?", "6*12", 72),
    ("Mia has 45 stickers and gives away 17. How many are left?", "45-17", 28),
    ("Four friends share 36 plums equally. How many does each get?", "36/4", 9),
    ("A bike costs $250. What do 5 bikes cost?", "250*5", 1250),
    ("Tom reads 23 pages on Monday and 38 on Tuesday. How many in all?", "23+38", 61),
    ("A train goes 80 km an hour for 3 hours. How far does it go?", "80*3", 240),
    ("A rope of 91 m is cut into 7 equal parts. How long is each?", "91/7", 13),
    ("A hall has 120 rows of 30 seats. How many seats has it?", "120*30", 3600),
]
_XML = "Respond in the following format:\n<reasoning>\n...\n</reasoning>\n<answer>\n...\n</answer>"
_THINK = "Think inside <think> </think> tags, then give only the final answer inside <answer> </answer> tags."

GSM: list[Row] = [
    {"prompt": f"{question} End with '#### <number>'.", "answer": f"That is {work} = <<{work}={n}>>{n}.\n#### {n}"}
    for question, work, n in _PROBLEMS
]
GSM_XML: list[Row] = [{"prompt": _chat(_XML, question), "answer": str(n)} for question, _, n in _PROBLEMS]
GSM_THINK: list[Row] = [{"prompt": _chat(_THINK, question), "solution": str(n)} for question, _, n in _PROBLEMS]
INTEGERS: list[Row] = [{"prompt": f"{question} Reply with the number.", "target": n} for question, _, n in _PROBLEMS]
VERL_GSM = [
    _verl("openai/gsm8k", f'{question} Output the final answer after "####".', str(n), index)
    for index, (question, _, n) in enumerate(_PROBLEMS)
]

_FRACTIONS = [
    ("1/2 + 1/4", "3/4"),
    ("1/3 + 1/2", "5/6"),
    ("1 - 5/8", "3/8"),
    ("2/3 * 3/5", "2/5"),
    ("7/2 / 3", "7/6"),
    ("1/5 - 1/2", "-3/10"),
    ("2/9 + 2/9", "4/9"),
    ("5/4 + 3/2", "11/4"),
]
FRACTIONS: list[Row] = [
    {"prompt": f"Compute {work}. Put the result, as a/b, in \\boxed{{}}.", "ground_truth": result, "level": 1 + i % 3}
    for i, (work, result) in enumerate(_FRACTIONS)
]
_SHARES = [(15, 17), (8, 45), (12, 62), (35, 9), (5, 250), (22, 81), (45, 13), (3, 28)]
DECIMALS: list[Row] = [
    {"prompt": f"What is {percent}% of {whole}? End with 'Answer: <number>'.", "value": percent * whole / 100}
    for percent, whole in _SHARES
]

_QUIZ = [
    ("Which planet is largest?", ["Mars", "Jupiter", "Venus", "Mercury"], 1),
    ("Which gas do plants take in?", ["Helium", "Neon", "Carbon dioxide", "Argon"], 2),
    ("Which of these is a mammal?", ["Whale", "Shark", "Trout", "Squid"], 0),
    ("Which metal is liquid at room temperature?", ["Iron", "Zinc", "Tin", "Mercury"], 3),
    ("Which organ pumps blood?", ["Liver", "Lung", "Heart", "Kidney"], 2),
    ("Which is the unit of force?", ["Newton", "Watt", "Volt", "Joule"], 0),
    ("Which ocean is deepest?", ["Arctic", "Indian", "Atlantic", "Pacific"], 3),
    ("Which shape has three sides?", ["Square", "Triangle", "Circle", "Hexagon"], 1),
]


def _with_options(question: str, options: list[str]) -> str:
    return "\n".join([question, *(f"{letter}. {option}" for letter, option in zip("ABCD", options, strict=True))])


CHOICE: list[Row] = [
    {"prompt": _with_options(question, options) + "\nEnd with 'Answer: <letter>'.", "answer": "ABCD"[index]}
    for question, options, index in _QUIZ
]
CHOICE_INDEX: list[Row] = [
    {"prompt": _chat(_THINK, _with_options(question, options)), "choices": options, "label": index}
    for question, options, index in _QUIZ
]

_PEOPLE = [
    ("Ana", 34, "Lisbon"),
    ("Ben", 51, "Leeds"),
    ("Chen", 27, "Wuhan"),
    ("Dara", 45, "Cork"),
    ("Emil", 19, "Graz"),
    ("Femi", 62, "Lagos"),
    ("Gita", 38, "Pune"),
    ("Hugo", 23, "Lyon"),
]
PEOPLE: list[Row] = [
    {
        "prompt": f"Return a JSON object with name, age and city: {name}, who is {age}, lives in {city}.",
        "expected": json.dumps({"name": name, "age": age, "city": city}),
    }
    for name, age, city in _PEOPLE
]
_REQUESTS = [
    ("Is it raining in Oslo?", "get_weather", "Oslo"),
    ("What time is it in Lima?", "get_time", "Lima"),
    ("Find me a room in Rome.", "find_hotel", "Rome"),
    ("How warm is Cairo?", "get_weather", "Cairo"),
    ("I need a bed in Quito.", "find_hotel", "Quito"),
    ("Is it noon yet in Perth?", "get_time", "Perth"),
    ("Will it snow in Riga?", "get_weather", "Riga"),
    ("Where can I stay in Hanoi?", "find_hotel", "Hanoi"),
]
_TOOLS = 'Call get_weather, get_time or find_hotel. Reply in JSON: {"name": ..., "arguments": {"city": ...}}'
TOOL_CALLS: list[Row] = [
    {"prompt": _chat(_TOOLS, request), "gold_call": {"name": tool, "arguments": {"city": city}}}
    for request, tool, city in _REQUESTS
]

_FACTS = [
    ("What is the capital of Australia?", ["Canberra"]),
    ("Who wrote Pride and Prejudice?", ["Jane Austen", "Austen"]),
    ("What is the highest mountain on Earth?", ["Mount Everest", "Everest"]),
    ("Which element has the symbol K?", ["potassium"]),
    ("Who discovered radium?", ["Marie Curie", "Curie"]),
    ("What is the capital of Argentina?", ["Buenos Aires"]),
    ("Which river flows through Vienna?", ["Danube", "Donau"]),
    ("Which language is spoken in Brazil?", ["Portuguese"]),
]
QA: list[Row] = [{"prompt": f"Answer briefly. {question}", "answer": names[0]} for question, names in _FACTS]
QA_ALIASES: list[Row] = [{"prompt": _chat(_THINK, question), "golden_answers": names} for question, names in _FACTS]
VERL_QA = [
    _verl("nq", f"{_THINK} {question}", {"target": names}, index) for index, (question, names) in enumerate(_FACTS)
]
MIXED: list[Row] = [
    *({"prompt": row["prompt"], "task": "math", "answer": str(row["target"])} for row in INTEGERS[:5]),
    *({"prompt": row["prompt"], "task": "trivia", "answer": row["answer"]} for row in QA[:5]),
]

_TOPICS = [
    ("Why do leaves look green?", "Their chlorophyll absorbs red light and reflects green.", "chlorophyll reflects"),
    ("What causes tides?", "The gravity of the moon pulls on the oceans.", "gravity moon"),
    ("Why does bread rise?", "As yeast ferments the sugar, it gives off gas.", "yeast gas"),
    ("Why does iron rust?", "It reacts with oxygen when moisture is present.", "oxygen moisture"),
    ("How do vaccines work?", "They teach the immune system to make antibodies.", "immune antibodies"),
    ("Why are there seasons?", "The tilt of the axis changes how much sunlight arrives.", "tilt sunlight"),
    ("Why does ice float?", "Its open lattice gives it a lower density than water.", "lattice density"),
    ("What makes thunder?", "A bolt of lightning heats the air, which expands fast.", "lightning expands"),
]
KEYWORDS: list[Row] = [
    {"prompt": question, "reference": reference, "keywords": keywords.split()}
    for question, reference, keywords in _TOPICS
]
_NEWS = [
    (
        "The council met on Monday. After a long debate it voted to close the old bridge for repairs until May.",
        "The council voted to close the old bridge until May.",
    ),
    (
        "Rain fell all week in the valley. Farmers say that floods ruined half of the wheat crop, and want aid.",
        "Floods ruined half of the wheat crop.",
    ),
    (
        "Fans queued from dawn. In a tense final, Rovers won the cup with a late goal from their captain.",
        "Rovers won the cup with a late goal.",
    ),
    (
        "After years of planning, the museum will open a new wing for modern art in June, its director said.",
        "The museum will open a modern art wing in June.",
    ),
    (
        "Talks broke down last night. Bus drivers will strike on Friday over pay, and delays are expected.",
        "Bus drivers will strike on Friday over pay.",
    ),
    (
        "While mapping the bay, divers found a Roman ship full of wine jars. It will be left where it lies.",
        "Divers found a Roman ship full of wine jars.",
    ),
    (
        "Several owners reported smoke. The maker has now recalled its kettles because of faulty wiring.",
        "The maker recalled its kettles because of faulty wiring.",
    ),
    (
        "Students had asked for more room to study. From next term the library will stay open all night.",
        "The library will stay open all night from next term.",
    ),
]
SUMMARIES: list[Row] = [
    {"prompt": f"Summarize in one sentence:\n{article}", "article": article, "summary": summary}
    for article, summary in _NEWS
]
