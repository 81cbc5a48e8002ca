"""Tool use: answer a question about a small database, through a tool that really runs SQL and really fails."""

import json
import random
import sqlite3
from dataclasses import dataclass
from itertools import count

from claw import markup
from claw.config.schema import number
from claw.envs.base import Environment, Observation, Transition
from claw.envs.qa.checks import numeric

TOOL = {
    "type": "function",
    "function": {
        "name": "run_sql",
        "description": "Runs one SQLite query on the shop's database.",
        "parameters": {"type": "object", "properties": {"query": {"type": "string"}}, "required": ["query"]},
    },
}
TABLE = "orders(city TEXT, item TEXT, price INTEGER)"
CITIES = ("Lima", "Oslo", "Accra", "Hanoi", "Quito", "Perth", "Tunis", "Kyoto")
ITEMS = ("lamp", "chair", "kettle", "rug", "clock", "vase")
QUESTIONS = {
    "How many orders from {city} cost more than {price}?": "count(*) FROM orders WHERE city = :city AND price > :price",
    "How many {item} orders cost less than {price}?": "count(*) FROM orders WHERE item = :item AND price < :price",
    "What was spent on {item} orders from {city}?": "total(price) FROM orders WHERE item = :item AND city = :city",
}
READING = {sqlite3.SQLITE_SELECT, sqlite3.SQLITE_READ, sqlite3.SQLITE_FUNCTION, sqlite3.SQLITE_RECURSIVE}
MAX_ROWS, MAX_CHARS, MAX_CALLS, MAX_THOUSAND_INSTRUCTIONS = 10, 2000, 4, 1000


@dataclass
class Sql(Environment):
    orders: int = number(200, at_least=1, at_most=10_000)
    error_penalty: float = 0.1

    def __post_init__(self) -> None:
        self.system_prompt = "Find the answer with the tool. Then reply with the number, and call no tool."
        luck = random.Random(0)
        rows = [(luck.choice(CITIES), luck.choice(ITEMS), luck.randint(5, 99)) for _ in range(self.orders)]
        self._database = database = sqlite3.connect(":memory:", check_same_thread=False)
        database.execute(f"CREATE TABLE {TABLE}")
        database.executemany("INSERT INTO orders VALUES (?, ?, ?)", rows)
        database.setlimit(sqlite3.SQLITE_LIMIT_LENGTH, 10 * MAX_CHARS)
        database.set_authorizer(lambda action, *_: sqlite3.SQLITE_OK if action in READING else sqlite3.SQLITE_DENY)

    def reset(self, seed: int) -> Observation:
        luck = random.Random(seed)
        question, query = luck.choice(list(QUESTIONS.items()))
        values = {"city": luck.choice(CITIES), "item": luck.choice(ITEMS), "price": luck.randrange(10, 95, 5)}
        self._answer = f"{self._run(f'SELECT {query}', values)[0][0]:.0f}"
        return Observation(question.format(**values), tools=[TOOL])

    def step(self, reply: str) -> Transition:
        parsed = markup.parse(reply, tools=True, whole=True)
        malformed = markup.OPENING.search(parsed.content)
        if not (parsed.calls or malformed):
            right = numeric(parsed.content, self._answer)
            return Transition(Observation("Right." if right else "Wrong."), float(right), done=True, success=right)
        results = [self._call(**call) for call in parsed.calls[:MAX_CALLS]]
        results += ['Error: a call must be {"name": ..., "arguments": {...}}, between its tags.'] * bool(malformed)
        shown = Observation("\n".join(results), role="tool", tools=[TOOL])
        if errors := [result for result in results if result.startswith("Error")]:
            hint = f"Call run_sql with a query on {TABLE}, and avoid this: {errors[0]}"
            return Transition(shown, -self.error_penalty, done=False, info={"verdict": -1, "hint": hint})
        return Transition(shown, 0.0, done=False)

    def close(self) -> None:
        self._database.close()

    def _call(self, name: str, arguments: str) -> str:
        query = json.loads(arguments).get("query")
        if name != "run_sql" or not isinstance(query, str):
            return "Error: the one tool is run_sql, and its one argument is query."
        try:
            return json.dumps(self._run(query, {}), default=repr)[:MAX_CHARS]
        except (sqlite3.Error, ValueError) as error:
            return f"Error: {error}"[:MAX_CHARS]

    def _run(self, query: str, values: dict[str, object]) -> list[tuple[float, ...]]:
        work = count()  # not a clock, so that an endless query fails in the same way each time
        self._database.set_progress_handler(lambda: next(work) > MAX_THOUSAND_INSTRUCTIONS, 1000)
        return self._database.execute(query, values).fetchmany(MAX_ROWS)
