"""The HTTP application."""

from importlib.metadata import version

from fastapi import FastAPI

from app.config_imports.routes import router as config_imports
from app.dashboard.routes import add_dashboard
from app.datasets.routes import router as datasets
from app.graders.routes import router as graders
from app.guards import RequestGuard
from app.inference.predict import router as predict
from app.inference.routes import add_inference
from app.inference.routes import router as chat
from app.jobs.evaluation_rows import router as evaluation_rows
from app.jobs.routes import router as jobs
from app.keys.routes import router as keys
from app.openai.files import router as files
from app.openai.fine_tuning import router as fine_tuning
from app.openai.graders import router as openai_graders
from app.operations.routes import router as operations
from app.plans.routes import router as plans
from app.predictions.routes import router as predictions
from app.projects.results import router as results
from app.projects.routes import router as projects
from app.projects.streams import EventStreams
from app.responses import ERROR_RESPONSES, add_error_handlers
from app.store.store import Store
from app.sweeps.routes import router as sweeps

_DESCRIPTION = """
Fine-tune a model in four calls:

1. `POST /api/v1/datasets` with your file, or use a `dataset_path` on the server.
2. `POST /api/v1/projects` with a `base_model` and the dataset's id.
3. `POST /api/v1/projects/{id}/start`, then poll `/progress`.
4. `GET /api/v1/projects/{id}/artifacts/lora_model.safetensors`.

Every error is `{"error": {"message", "type", "param", "code"}}`. Once any key exists, send one as
`Authorization: Bearer KEY`.
"""


def create_app(store: Store) -> FastAPI:
    app = FastAPI(
        title="loraworks",
        version=version("loraworks"),
        description=_DESCRIPTION,
        docs_url=None,  # FastAPI's own page loads from a CDN, so `add_dashboard` serves another
        redoc_url=None,
        generate_unique_id_function=lambda route: route.name,
    )
    app.state.store, app.state.streams = store, EventStreams(store)
    app.add_middleware(RequestGuard, store=store)
    add_error_handlers(app)
    add_inference(app, store, store.settings.inference_url)
    for router in (files, fine_tuning, openai_graders, chat):
        app.include_router(router, prefix="/v1", responses=ERROR_RESPONSES)
    for router in (
        projects,
        results,
        jobs,
        evaluation_rows,
        predict,
        predictions,
        datasets,
        plans,
        sweeps,
        graders,
        config_imports,
        keys,
    ):
        app.include_router(router, prefix="/api/v1", responses=ERROR_RESPONSES)
    app.include_router(operations)
    add_dashboard(app)
    return app
