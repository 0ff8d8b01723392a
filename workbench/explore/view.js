// One figure. plotly.js is loaded once for the whole page.
const HOVER_DEBOUNCE_MS = 60;
const SUBTITLE_LINE_HEIGHT = 15; // as in plot/theme.py

async function loadPlotly(library) {
  const script = new Blob([library.get("value")], { type: "text/javascript" });
  return (await import(URL.createObjectURL(script))).default;
}

// Draws are queued with a paint between them, so that the first figure appears before the rest are drawn.
function enqueueDraw(draw) {
  const waitForPaint = () => new Promise((resolve) => requestAnimationFrame(() => setTimeout(resolve)));
  globalThis.gaitWorkbenchDrawQueue = Promise.resolve(globalThis.gaitWorkbenchDrawQueue).then(draw).catch(reportError).then(waitForPaint);
}

// Rewrap the subtitle to the view's width. The figure grows by the added lines, so that they never cover the plot.
function fitSubtitle(layout, width) {
  const subtitle = layout.title?.subtitle;
  if (!subtitle?.text) return layout;
  const context = document.createElement("canvas").getContext("2d");
  context.font = `${subtitle.font.size}px ${layout.font.family}`;
  const lines = [];
  for (const word of subtitle.text.split(/ |<br>/)) {
    const extended = `${lines.at(-1)} ${word}`;
    if (lines.length && context.measureText(extended).width < width - 16) lines[lines.length - 1] = extended;
    else lines.push(word);
  }
  const extraHeight = SUBTITLE_LINE_HEIGHT * (lines.length - subtitle.text.split("<br>").length);
  const titleOffset = (1 - layout.title.y) * layout.height;
  subtitle.text = lines.join("<br>");
  layout.height += extraHeight;
  layout.margin.t += extraHeight;
  layout.title.y = 1 - titleOffset / layout.height;
  return layout;
}

function render({ model, el }) {
  let isMounted = true;
  let dispose = () => {};
  const getWidgetModel = (name) => model.widget_manager.get_model(model.get(name));
  const plot = document.createElement("div");
  const save = Object.assign(document.createElement("button"), { textContent: "SVG", title: "Save this figure as SVG" });
  save.style.cssText = "position:absolute;right:2px;bottom:2px;font-size:10px;opacity:.55;cursor:pointer;" +
    "background:none;color:var(--jp-ui-font-color1);border:1px solid #8888;border-radius:3px";
  Object.assign(el.style, { position: "relative", paddingBottom: "18px" });
  el.append(plot, save);

  Promise.all([getWidgetModel("library_id"), getWidgetModel("spec_id")]).then(async ([library, spec]) => {
    const Plotly = await (globalThis.gaitWorkbenchPlotly ??= loadPlotly(library));
    if (!isMounted) return;
    let hasListeners = false;
    let isDrawQueued = false;
    let hoverTimer = 0;
    const serializePoint = ({ x, y, pointNumber, customdata }) => ({ x, y, index: pointNumber, datum: customdata?.[0] ?? null });

    function addListeners() {
      hasListeners = true;
      const send = (event, points) => model.get("events").includes(event) && model.send({ event, points: points.map(serializePoint) });
      plot.on("plotly_click", ({ points }) => send("click", points));
      plot.on("plotly_selected", (selection) => selection && send("select", selection.points));
      plot.on("plotly_hover", ({ points }) => {
        clearTimeout(hoverTimer);
        hoverTimer = setTimeout(() => send("hover", points), HOVER_DEBOUNCE_MS);
      });
    }

    function draw() {
      isDrawQueued = false;
      if (!isMounted || !spec.get("value") || !el.clientWidth) return;
      const { data, layout } = JSON.parse(spec.get("value"));
      const textColor = getComputedStyle(el).getPropertyValue("--jp-ui-font-color1").trim();
      if (textColor) {
        layout.paper_bgcolor = "rgba(0,0,0,0)";
        layout.font.color = textColor;
        layout.modebar = { ...layout.modebar, bgcolor: "rgba(0,0,0,0)", color: "#888", activecolor: textColor };
      }
      Plotly.react(plot, data, { ...fitSubtitle(layout, el.clientWidth), width: el.clientWidth }, model.get("config"));
      if (!hasListeners) addListeners();
    }

    function redraw() {
      if (!isDrawQueued) enqueueDraw(draw);
      isDrawQueued = true;
    }

    save.onclick = () => {
      const figure = JSON.parse(spec.get("value"));
      fitSubtitle(figure.layout, el.clientWidth);
      Plotly.downloadImage(figure, { format: "svg", width: el.clientWidth, height: figure.layout.height, filename: "figure" });
    };
    let width = 0;
    const resizeObserver = new ResizeObserver(() => width !== (width = el.clientWidth) && redraw());
    const themeObserver = new MutationObserver(() => setTimeout(redraw, 300));
    resizeObserver.observe(el);
    themeObserver.observe(document.body, { attributeFilter: ["data-jp-theme-name"] });
    spec.on("change:value", redraw);
    dispose = () => {
      resizeObserver.disconnect();
      themeObserver.disconnect();
      spec.off("change:value", redraw);
      Plotly.purge(plot);
    };
  });

  return () => {
    isMounted = false;
    dispose();
  };
}

export default { render };
