// Ray casting against the airway wall. three.js's Raycaster tests every triangle, which is too slow for each frame.

const GRID_CELL_MM = 3;

/** A uniform grid of the triangles of `surface`, traversed by the method of Amanatides and Woo. */
class WallRaycaster {
  facesByCell = new Map();

  constructor({ geometry, branchIds }) {
    const [positions, indices] = [geometry.getAttribute("position").array, geometry.index.array];
    Object.assign(this, { positions, indices, branchIds, origin: geometry.boundingBox.min.toArray() });
    this.shape = geometry.boundingBox.max.toArray().map((value, axis) => this.findCellIndex(value, axis) + 1);
    const [first, last] = [[], []];
    for (let face = 0; face < indices.length; face += 3) {
      for (let axis = 0; axis < 3; axis++) {
        const a = positions[3 * indices[face] + axis];
        const b = positions[3 * indices[face + 1] + axis];
        const c = positions[3 * indices[face + 2] + axis];
        first[axis] = this.findCellIndex(Math.min(a, b, c), axis);
        last[axis] = this.findCellIndex(Math.max(a, b, c), axis);
      }
      for (let x = first[0]; x <= last[0]; x++) {
        for (let y = first[1]; y <= last[1]; y++) {
          for (let z = first[2]; z <= last[2]; z++) {
            const key = this.encodeCell(x, y, z);
            if (!this.facesByCell.get(key)?.push(face)) this.facesByCell.set(key, [face]);
          }
        }
      }
    }
  }

  findCellIndex(coordinate, axis) {
    return Math.floor((coordinate - this.origin[axis]) / GRID_CELL_MM);
  }

  encodeCell(x, y, z) {
    return (x * this.shape[1] + y) * this.shape[2] + z;
  }

  /**
   * Casts a ray from `start`, a point in the lumen, through `point`. Returns the `distanceMm` to the first triangle and
   * the `branchIds` of its vertices, or null if the ray leaves the grid.
   */
  castRay(start, point) {
    const { ray } = new THREE.Raycaster(start, point.clone().sub(start).normalize());
    const [coordinates, direction] = [start.toArray(), ray.direction.toArray()];
    const cell = coordinates.map((value, axis) => this.findCellIndex(value, axis));
    const exitDistances = direction.map((component, axis) => {
      const boundary = this.origin[axis] + (cell[axis] + (component > 0)) * GRID_CELL_MM;
      return component ? (boundary - coordinates[axis]) / component : Infinity;
    });
    const [a, b, c, intersection] = Array.from({ length: 4 }, () => new Vector3());
    let [nearestFace, distanceMm] = [null, Infinity];
    while (ray.direction.lengthSq() && cell.every((index, axis) => index >= 0 && index < this.shape[axis])) {
      for (const face of this.facesByCell.get(this.encodeCell(...cell)) ?? []) {
        a.fromArray(this.positions, 3 * this.indices[face]);
        b.fromArray(this.positions, 3 * this.indices[face + 1]);
        c.fromArray(this.positions, 3 * this.indices[face + 2]);
        if (!ray.intersectTriangle(a, b, c, false, intersection)) continue;
        const faceDistanceMm = intersection.distanceTo(start);
        if (faceDistanceMm < distanceMm) [nearestFace, distanceMm] = [face, faceDistanceMm];
      }
      const axis = exitDistances.indexOf(Math.min(...exitDistances));
      if (distanceMm <= exitDistances[axis]) break;
      cell[axis] += Math.sign(direction[axis]);
      exitDistances[axis] += GRID_CELL_MM / Math.abs(direction[axis]);
    }
    if (nearestFace === null) return null;
    return { distanceMm, branchIds: [0, 1, 2].map((corner) => this.branchIds[this.indices[nearestFace + corner]]) };
  }
}
