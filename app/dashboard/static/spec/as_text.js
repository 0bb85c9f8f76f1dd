// A spec as a YAML file, and a request as shell commands.

import { addressOf, storedKey } from "../api.js";

// YAML takes JSON as it is, but for these characters. A terminal would act on some of them too.
const json = (value, indent) =>
  JSON.stringify(value, null, indent).replace(
    /[\x7f-\x9f\u2028\u2029\ufffe\uffff]/g,
    (character) => `\\u${character.charCodeAt(0).toString(16).padStart(4, "0")}`,
  );

const isPlain = (text) =>
  /^[a-z/]([\w./ -]*\w)?$/i.test(text) && !/^(true|false|yes|no|on|off|null)$/i.test(text);

const scalar = (value) => (typeof value === "string" && isPlain(value) ? value : json(value));

function yamlValue(value) {
  if (typeof value !== "object" || !Object.keys(value).length) return ` ${scalar(value)}`;
  const lines = Object.entries(value).map(
    ([key, inner]) => `${Array.isArray(value) ? "-" : `${scalar(key)}:`} ${scalar(inner)}`,
  );
  return lines.map((line) => `\n  ${line}`).join("");
}

export const asYaml = (spec) =>
  Object.entries(spec)
    .map(([name, value]) => `${name}:${yamlValue(value)}`)
    .join("\n");

export const quoted = (text) => `'${text.replaceAll("'", "'\\''")}'`;

/** The request, and the one that starts its project. The key is named, and never shown. */
export function asCurl({ method, path, body }) {
  const curl = storedKey() ? 'curl -sS -H "Authorization: Bearer $LORAWORKS_API_KEY"' : "curl -sS";
  const first = `${curl} ${method === "POST" ? "" : `-X ${method} `}"$API/${path}" --json ${quoted(json(body, 2))}`;
  return [
    `API=${quoted(addressOf("").href.replace(/\/$/, ""))}`,
    `ID=$(${first} | jq -er '.id // error(.error.message)') &&`,
    `${curl} -X POST "$API/projects/$ID/start"`,
  ].join("\n");
}
