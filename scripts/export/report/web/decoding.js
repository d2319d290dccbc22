// Decoders for the formats of encoding.py.

const { Vector3 } = THREE;
const STEPS_PER_MM = 64;

function decodeBase64(text) {
  const binary = atob(text);
  const bytes = new Uint8Array(binary.length);
  for (let i = 0; i < bytes.length; i++) bytes[i] = binary.charCodeAt(i);
  return bytes;
}

/** Returns a Response whose body is the decompressed content of Base64 zlib data. */
function decompressBase64(text) {
  return new Response(new Blob([decodeBase64(text)]).stream().pipeThrough(new DecompressionStream("deflate")));
}

function decodeJson(text) {
  return decompressBase64(text).json();
}

/** Inverts `encode_integers`. Returns a flat Int32Array in row-major order. */
async function decodeIntegers(text, columnCount = 1) {
  const bytes = new Uint8Array(await decompressBase64(text).arrayBuffer());
  const count = bytes.length / 4;
  const values = new Int32Array(count);
  for (let column = 0, i = 0, value = 0; column < columnCount; column++) {
    for (let outputIndex = column; outputIndex < count; outputIndex += columnCount, i++) {
      const zigzag = bytes[i] | (bytes[count + i] << 8) | (bytes[2 * count + i] << 16) | (bytes[3 * count + i] << 24);
      values[outputIndex] = value += (zigzag >>> 1) ^ -(zigzag & 1);
    }
  }
  return values;
}

/** Inverts `encode_points`. Returns a flat Float32Array of x, y, z in mm. */
async function decodeCoordinates(text) {
  return new Float32Array(await decodeIntegers(text, 3)).map((quantized) => quantized / STEPS_PER_MM);
}

/** Inverts `encode_points`. Returns an array of Vector3 in mm. */
async function decodePoints(text) {
  const coordinates = await decodeCoordinates(text);
  return Array.from({ length: coordinates.length / 3 }, (_, row) => new Vector3().fromArray(coordinates, 3 * row));
}
