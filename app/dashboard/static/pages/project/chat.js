// Talking with the tuned model and its base, side by side. Each sees only its own earlier answers.

import { request } from "../../api.js";
import { fill, h, redrawer, uniqueId } from "../../dom.js";
import { eventsOf } from "../../live.js";
import { card } from "../../parts/blocks.js";
import { button, link } from "../../parts/buttons.js";
import { empty, notice, waiting } from "../../parts/states.js";
import { answer, callText, reasoning } from "./answers.js";
import { attachments, contentOf, sentPictures } from "./attachments.js";
import { instructionIn } from "../../parts/instruction.js";
import { labelled, sendOnEnter } from "../../parts/job_form.js";
import { toolBox } from "./tools.js";

export function chat(run) {
  const element = h(".stack");
  const instead = (title, text, tab) =>
    h(
      ".card",
      empty("chat", title, text, tab && link(`Go to ${tab}`, `#/projects/${run.id}/${tab.toLowerCase()}`)),
    );
  const draw = redrawer(element, (loaded, ready, ofPictures, isEncoder) => {
    if (!loaded) return h(".card", waiting("Loading."));
    if (ofPictures)
      return instead("This model draws, and does not chat", "Its pictures are in the Results tab.");
    if (isEncoder)
      return instead("This model gives labels, and does not chat", "Try it on a text or a file.", "Predict");
    const text = "When training has completed, you can talk with the tuned model and its base here.";
    return ready ? conversation(run) : instead("Nobody to talk to yet", text);
  });
  run.watch(["files"], () =>
    draw(
      Boolean(run.files),
      run.project.status === "completed",
      run.ofPictures,
      run.documents.report?.writes_text === false,
      Boolean(run.description), // which has the tools, and may arrive just after the status
    ),
  );
  return element;
}

function option(label, attributes) {
  const [id, input] = [uniqueId(), h("input.brief", { type: "number", required: true, ...attributes })];
  input.id = id;
  return [h(".row", h("label.muted", { for: id }, label), input), () => input.valueAsNumber];
}

/** An element, and a function that gives the turns that open each request and the tools that go with it. */
function setUp({ tool_context: trained, system_prompt: usual } = {}) {
  const system = h("textarea", { rows: 2, placeholder: usual }, trained?.system);
  const [box, tools] = toolBox(trained?.tools ?? []);
  const element = h(
    "details.card",
    { open: Boolean(trained) },
    h("summary", "Tools and system prompt"),
    h(".stack", box, labelled("System prompt", system)),
  );
  return [element, () => [system.value.trim() ? [{ role: "system", content: system.value }] : [], tools()]];
}

function conversation(run) {
  const [base, tuned] = [{ model: `${run.id}:base` }, { model: run.id }];
  const turns = h(".stack", { role: "log", "aria-label": "Conversation" });
  const sees = Boolean(run.description?.reads_pictures);
  const box = h("textarea", {
    rows: 1,
    placeholder: "Ask both models",
    "aria-label": "Message",
    required: !sees,
    onkeydown: sendOnEnter,
  });
  const attached = sees ? attachments(box) : null;
  const [heat, temperature] = option("Temperature", { value: 0, min: 0, max: 2, step: "any" });
  const [length, tokens] = option("Longest answer", { value: 200, min: 1, title: "In tokens" });
  const [send, stop] = [
    h("button.button.primary", "Send"),
    button("Stop", () => asking.abort(), { icon: "stop", hidden: true }),
  ];
  const form = h(
    "form.stack",
    { onsubmit },
    attached?.element,
    h(".joined", attached?.button, box, send, stop),
    h(".row.options", heat, length),
  );
  const [settings, context] = setUp(run.description);
  let asking;

  function clear() {
    asking?.abort();
    [base.messages, tuned.messages] = [[], []];
    box.value ||= instructionIn(run.description?.inputs?.columns ?? {}) ?? ""; // as in its training
    const ask = (prompt) => {
      box.value = prompt;
      form.requestSubmit();
    };
    const starters = run.project.sample_prompts
      .slice(0, 3)
      .map((prompt) => button(h("span.clipped", prompt), () => ask(prompt), { small: true }));
    fill(
      turns,
      empty(
        "chat",
        "See what it has learnt",
        "The base model and the tuned one each answer what you ask." +
          (sees ? " Attach, drop or paste a picture." : ""),
        ...starters,
      ),
    );
  }

  /** Each of `asked` is [a model, the turns that are added to its conversation, where its answer goes]. */
  async function answerEach(...asked) {
    const signal = AbortSignal.any([run.signal, (asking = new AbortController()).signal]);
    const [opening, tools] = context();
    const options = { temperature: temperature(), max_completion_tokens: tokens(), tools };
    [send.hidden, stop.hidden, turns.ariaBusy] = [true, false, "true"];
    for (const [side, added, element] of asked) {
      const { model, messages } = side;
      const body = { model, messages: [...opening, ...messages, ...added], ...options };
      const message = await reply(body, element, signal);
      if (message) messages.push(...added, message);
      if (message?.tool_calls) element.append(toolReplies(side, message.tool_calls, element));
    }
    [send.hidden, stop.hidden, turns.ariaBusy] = [false, true, null];
  }

  function toolReplies(side, calls, element) {
    const inputs = calls.map(() => h("input", { required: true }));
    function onsubmit(event) {
      event.preventDefault();
      if (send.hidden) return;
      const added = calls.map(({ id }, at) => ({
        role: "tool",
        tool_call_id: id,
        content: inputs[at].value,
      }));
      event.target.remove();
      element.append(...added.map(({ content }) => h("p.muted", `The tool returned: ${content}`)), h("p"));
      box.focus();
      answerEach([side, added, element]);
    }
    const fields = calls.map((call, at) => labelled(`What ${call.function.name} returns`, inputs[at]));
    return h("form.job-fields", { onsubmit }, fields, h("button.button", "Reply"));
  }

  async function onsubmit(event) {
    event.preventDefault();
    if (send.hidden) return;
    const pictures = attached ? await attached.take() : [];
    const text = box.value.trim();
    if (!text && !pictures.length) return;
    const [left, right] = [answer("Base", waiting("Waiting its turn.")), answer("Tuned", null, true)];
    for (const outdated of turns.querySelectorAll(":scope > .empty, form")) outdated.remove();
    turns.append(h(".exchange", sentPictures(pictures), text && h("p.prompt", text), left, right));
    box.value = "";
    box.focus();
    form.scrollIntoView({ block: "nearest" });
    const added = [{ role: "user", content: contentOf(text, pictures) }];
    answerEach([tuned, added, right], [base, added, left]);
  }

  clear();
  const element = card("Chat", button("Clear", clear, { small: true }), turns, form);
  attached?.listenOn(element);
  return [element, settings];
}

/** Streams an answer into the last child of `element`, and gives it as a message if it has anything in it. */
async function reply(body, element, signal) {
  const [text, thought, calls] = [element.lastChild, reasoning(), []];
  let [written, ending] = ["", null];
  fill(text, waiting("Thinking. The first answer waits for the model to load."));
  try {
    const response = await request("/v1/chat/completions", { body: { ...body, stream: true }, signal });
    for await (const { data } of eventsOf(response)) {
      const { choices: [choice] = [], error } = data === "[DONE]" ? {} : JSON.parse(data);
      if (error) throw new Error(error.message);
      if (choice?.delta.reasoning_content) {
        if (!thought.parentNode) {
          text.before(thought);
          fill(text, waiting("Reasoning."));
        }
        thought.lastChild.append(choice.delta.reasoning_content);
      }
      if ((written += choice?.delta.content ?? "")) text.textContent = written;
      for (const { index, id, function: piece } of choice?.delta.tool_calls ?? []) {
        // vLLM sends a call in pieces.
        const call = (calls[index] ??= { id, type: "function", function: { name: "", arguments: "" } });
        for (const part of ["name", "arguments"]) call.function[part] += piece?.[part] ?? "";
      }
      ending = choice?.finish_reason ?? ending;
    }
    if (!ending) throw new Error("The answer broke off. Ask again.");
    element.append(...calls.map((call) => h("pre.call", callText(call.function))));
    const cut = ending === "length" && (written || thought.parentNode);
    if (cut || !(written || calls.length))
      element.append(h("small.muted", cut ? "Cut off at the longest answer." : "It wrote nothing."));
  } catch (error) {
    calls.length = 0;
    element.append(signal.aborted ? h("small.muted", "Stopped.") : notice("bad", error.message));
  }
  text.textContent = written;
  if (calls.length) return { role: "assistant", content: written || null, tool_calls: calls };
  return written && { role: "assistant", content: written };
}
