"""The plug-in environment of docs/environments.md."""

import sqlite3

from nextstate.envs.environment import Opening
from nextstate.envs.policy import WORDS, Move
from nextstate.envs.real import RealEnvironment

SCHEMA = "CREATE TABLE stock (item TEXT PRIMARY KEY, count INTEGER)"


class Sql(RealEnvironment):
    domain = "sql"
    database = None

    def reset(self, seed=0):
        self.close()
        self.database = sqlite3.connect(":memory:")
        self.database.setlimit(sqlite3.SQLITE_LIMIT_ATTACHED, 0)  # ATTACH would write files
        self.database.execute(SCHEMA)
        return Opening(SCHEMA, "One SQL statement.", meta={"versions": {"sqlite": sqlite3.sqlite_version}})

    def step(self, action):
        try:
            rows, self.failed = self.database.execute(action).fetchall(), False
        except sqlite3.Error as error:
            rows, self.failed = [[f"Error: {error}"]], True
        return "\n".join("|".join(map(str, row)) for row in rows)

    def explore(self, opening, random):
        item = random.choice(WORDS)
        yield Move(f"INSERT INTO stock VALUES ('{item}', {random.randrange(100)})")
        yield Move("SELECT * FROM stock", stateful=True)
        yield Move(f"SELECT {item}_price FROM stock")
        yield Move("SELECT datetime('now')")

    def close(self):
        if self.database:
            self.database.close()
