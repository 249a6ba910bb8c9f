//! The datasets that an HDF5 file names in other files.

use std::path::{Path, PathBuf};

use rust_hdf5::{H5Group, Hdf5Error, LinkClass};

/// Links are looked for under this many groups at most, since groups can hold one another in a ring.
const MAX_DEPTH: usize = 6;

pub struct Linked {
    /// The path of the dataset from the first file's root, through the link.
    pub name: String,
    /// The file that holds the dataset, or why the link leads nowhere.
    pub holder: Result<PathBuf, String>,
}

/// A group on the way from the root.
struct Place {
    group: H5Group,
    /// The group's path with its slash, or nothing for the root.
    prefix: String,
    holder: PathBuf,
    /// An external link has been crossed.
    outside: bool,
}

/// Every dataset behind an external link of the file at `path`, whether the link names it or a group above it.
pub fn linked(root: H5Group, path: &Path) -> Result<Vec<Linked>, Hdf5Error> {
    let mut found = Vec::new();
    let mut places = vec![Place { group: root, prefix: String::new(), holder: path.to_owned(), outside: false }];
    while let Some(place) = places.pop() {
        for link in place.group.link_names()? {
            let name = format!("{}{link}", place.prefix);
            let (holder, target) = match place.group.link_class(&link)? {
                LinkClass::Hard => (Some(place.holder.clone()), None),
                LinkClass::External { file, .. } => (locate(&place.holder, &file, "HDF5_EXT_PREFIX"), Some(file)),
                LinkClass::Soft { .. } | LinkClass::UserDefined { .. } => continue,
            };
            let Some(holder) = holder else {
                let reason = format!("it links to the file {}, which is missing", target.unwrap_or_default());
                found.push(Linked { name, holder: Err(reason) });
                continue;
            };
            let outside = place.outside || target.is_some();
            match place.group.group(&link) {
                Ok(group) if name.matches('/').count() < MAX_DEPTH => {
                    places.push(Place { group, prefix: name + "/", holder, outside });
                }
                Err(_) if outside => found.push(Linked { name, holder: Ok(holder) }),
                _ => {}
            }
        }
    }
    Ok(found)
}

/// Where HDF5 finds the file that `holder` names: as it is given, under the folders of an environment `variable`,
/// beside the holder, or in the working folder.
pub fn locate(holder: &Path, name: &str, variable: &str) -> Option<PathBuf> {
    let given = Path::new(name);
    let relative = if given.is_absolute() { Path::new(given.file_name()?) } else { given };
    let beside = holder.parent()?;
    let listed = std::env::var(variable).unwrap_or_default().replace("${ORIGIN}", &beside.to_string_lossy());
    let behind_links = holder.canonicalize().ok()?.parent()?.to_owned();
    let prefixes = listed.split(':').filter(|prefix| !prefix.is_empty()).map(PathBuf::from);
    let folders = prefixes.chain([beside.to_owned(), PathBuf::new(), behind_links]);
    let absolute = given.is_absolute().then(|| given.to_owned());
    absolute.into_iter().chain(folders.map(|folder| folder.join(relative))).find(|path| path.is_file())
}
