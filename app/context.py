"""What every route is given."""

from dataclasses import dataclass
from typing import Annotated

from fastapi import Depends, Request

from app.settings import Settings
from app.store.database import Database


@dataclass(frozen=True)
class Context:
    settings: Settings
    database: Database


async def _context(request: Request) -> Context:
    return request.app.state.context


Service = Annotated[Context, Depends(_context)]
