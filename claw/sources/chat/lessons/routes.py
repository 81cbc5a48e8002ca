"""The routes by which a user reads, adds and deletes lessons."""

from typing import Any

from flask import Flask
from pydantic import BaseModel

from claw.rewards.scorer import Topic
from claw.services.http.bodies import ApiError, read_body
from claw.sources.chat.database import Database
from claw.sources.chat.lessons.book import LessonBook


class LessonRequest(BaseModel):
    text: str
    topic: Topic | None = None  # left out: the judge's


def add_lesson_routes(app: Flask, book: LessonBook, database: Database) -> None:
    @app.get("/lessons")
    def lessons() -> dict[str, Any]:
        return {"lessons": [lesson.shown() for lesson in book.up_to_date()]}

    @app.post("/lessons")
    def add_lesson() -> dict[str, Any]:
        given = read_body(LessonRequest)
        return book.add(given.text, given.topic).shown()

    @app.delete("/lessons/<lesson_id>")
    def delete_lesson(lesson_id: str) -> dict[str, Any]:
        with database.transaction():
            if not (lesson := next((one for one in book.all() if str(one.id) == lesson_id), None)):
                raise ApiError(404, f"There is no lesson '{lesson_id}'. /lessons lists them.")
            book.forget("id = ?", lesson.id)
        database.erase_traces()
        return {"deleted": lesson.shown()}
