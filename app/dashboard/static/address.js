// Changing the address, which only the page that is being shown may do. `signal` is that page's.

/** Opens another page in this one's place, so that Back does not return to what has been sent or deleted. */
export const leaveFor = (address, signal) => signal.aborted || location.replace(`#${address}`);

/** Records the page's state in the address, without opening it again. */
export const noteAddress = (address, signal) => signal.aborted || history.replaceState(null, "", `#${address}`);
