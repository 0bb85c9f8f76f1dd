// The API reference at /docs. Swagger UI's own files come from the package fastapi-swagger.

import { addressOf } from "../api.js";

SwaggerUIBundle({
  url: addressOf("/openapi.json").href,
  dom_id: "#reference",
  deepLinking: true,
  validatorUrl: null, // or the description's address would be sent to an online validator
});
