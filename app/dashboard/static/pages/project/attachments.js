// The pictures that go with the next chat message. They are chosen, dropped or pasted.

import { fill, h } from "../../dom.js";
import { button } from "../../parts/buttons.js";
import { notice } from "../../parts/states.js";
import { takeDrops } from "../../spec/editors/upload.js";

// Every request repeats the conversation's pictures, so a large file is sent as a smaller JPEG.
const [MOST_BYTES, MOST_PIXELS] = [4 * 2 ** 20, 2048 ** 2];
const SENT_AS_THEY_ARE = ["image/png", "image/jpeg", "image/webp"];

async function asJpeg(bitmap) {
  const scale = Math.min(1, Math.sqrt(MOST_PIXELS / (bitmap.width * bitmap.height)));
  const [width, height] = [bitmap.width, bitmap.height].map((side) => Math.ceil(side * scale));
  const context = new OffscreenCanvas(width, height).getContext("2d");
  Object.assign(context, { fillStyle: "white", imageSmoothingQuality: "high" }); // white, as in training
  context.fillRect(0, 0, width, height);
  context.drawImage(bitmap, 0, 0, width, height);
  return context.canvas.convertToBlob({ type: "image/jpeg", quality: 0.9 });
}

async function dataUrl(file) {
  const bitmap = await createImageBitmap(file); // which fails on anything but a picture
  const sent = SENT_AS_THEY_ARE.includes(file.type) && file.size <= MOST_BYTES ? file : await asJpeg(bitmap);
  bitmap.close();
  return new Promise((resolve, reject) => {
    const reader = new FileReader();
    Object.assign(reader, { onload: () => resolve(reader.result), onerror: reject }).readAsDataURL(sent);
  });
}

const picture = ({ name, url }) => h("img", { src: url, alt: name, title: name });

export const sentPictures = (pictures) =>
  h(
    "ul.thumbnails",
    pictures.map((each) => h("li", picture(each))),
  );

/** A message's `content`, in OpenAI's format. The pictures come first, as they do in training by default. */
export function contentOf(text, pictures) {
  const parts = pictures.map(({ url }) => ({ type: "image_url", image_url: { url } }));
  return parts.length ? [...parts, ...(text ? [{ type: "text", text }] : [])] : text;
}

/**
 * `box` is where the message is typed. It gives:
 *   element, button   the attached pictures, and the button that chooses more
 *   listenOn(target)  has an element take dropped and pasted files
 *   take()            removes the pictures once all are read, and gives each one's `name` and `url`
 */
export function attachments(box) {
  const [list, problem] = [h("ul.thumbnails", { "aria-label": "Attached pictures" }), h(".slot")];
  let [pictures, reading] = [[], Promise.resolve()];

  function show(changed) {
    pictures = changed;
    fill(list, pictures.map(item));
  }

  function item(one) {
    function remove() {
      show(pictures.filter((each) => each !== one));
      box.focus();
    }
    const looks = { icon: "close", bare: true, small: true };
    return h("li", picture(one), button(`Remove ${one.name}`, remove, looks));
  }

  async function read(file) {
    try {
      const url = await dataUrl(file);
      show([...pictures, { name: file.name, url }]);
    } catch {
      problem.append(notice("bad", `${file.name} cannot be read as a picture. Use a PNG, JPEG or WebP file.`));
    }
  }

  function add(files) {
    fill(problem);
    for (const file of files) reading = reading.then(() => read(file));
  }

  function onchange() {
    add([...input.files]);
    input.value = ""; // so that the same file can be chosen again
    box.focus();
  }
  const input = h("input", { type: "file", accept: "image/*", multiple: true, hidden: true, onchange });

  return {
    element: [problem, list, input],
    button: button("Attach a picture", () => input.click(), { icon: "picture", bare: true }),
    listenOn(target) {
      takeDrops(target, add);
      target.addEventListener("paste", (event) => {
        const { files, types } = event.clipboardData;
        // A spreadsheet copies its cells both as text and as a picture.
        if (!files.length || (types.includes("text/plain") && types.includes("text/html"))) return;
        event.preventDefault();
        add([...files]);
      });
    },
    async take() {
      await reading;
      const taken = pictures;
      show([]);
      return taken;
    },
  };
}
