// A part that updates itself holds still while someone works in it, and while nobody looks.
document.addEventListener("htmx:beforeRequest", (event) => {
  const part = event.target;
  if (part.matches("[data-live]") && (document.hidden || part.querySelector(":checked, :focus-visible"))) {
    event.preventDefault();
  }
});
