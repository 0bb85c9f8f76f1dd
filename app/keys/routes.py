"""Routes for keys. They need an admin key."""

from fastapi import APIRouter

from app.context import Admin
from app.keys import logic
from app.keys.schemas import CreatedKey, Key, NewKey
from app.responses import Page

router = APIRouter(prefix="/keys", tags=["keys"])


@router.post("", status_code=201)
def create_key(asked: NewKey, context: Admin) -> CreatedKey:
    """Once any key exists, every request needs one, on loopback too."""
    key, secret = logic.create(context.database, asked)
    return CreatedKey(**vars(Key.model_validate(key)), key=secret)


@router.get("")
def list_keys(context: Admin) -> Page[Key]:
    """The newest first, revoked ones too."""
    with context.database.read() as session:
        return Page(data=[Key.model_validate(key) for key in logic.all_keys(session)], has_more=False)


@router.delete("/{id}")
def revoke_key(id: str, context: Admin) -> Key:
    """It stops working at once. Its jobs go on, and admin keys still see what it made."""
    return Key.model_validate(logic.revoke(context.database, id))
