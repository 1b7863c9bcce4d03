// Takes a file that is chosen, or dropped anywhere on the page.
"use strict";

function takeFiles(onFile) {
  const places = document.querySelectorAll(".drop");
  const highlight = (isOver) => places.forEach((place) => place.classList.toggle("over", isOver));
  // Text that is dragged into a field is left to the browser.
  const hasFiles = (event) => event.dataTransfer.types.includes("Files");
  for (const place of places) {
    place.control.onchange = (event) => {
      onFile(event.target.files[0]);
      event.target.value = "";
    };
  }
  document.ondragover = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(true);
  };
  document.ondragleave = () => highlight(false);
  document.ondrop = (event) => {
    if (!hasFiles(event)) return;
    event.preventDefault();
    highlight(false);
    onFile(event.dataTransfer.files[0]);
  };
}
